//! Draws memory over time: a panel for each case, on one scale of memory.

use anyhow::Result;
use aotload::MemoryUse;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::{Row, Sample};
use crate::terminal::logging::printable;

pub(super) const WIDTH: u32 = 880;
pub(super) const PANEL_HEIGHT: u32 = 310;
pub(super) const FONT: &str = "sans-serif";
const MIB: f64 = (1 << 20) as f64;
const MARK: RGBColor = RGBColor(110, 110, 110);

struct Curve {
    name: &'static str,
    colour: RGBColor,
    /// Seconds and MiB.
    points: Vec<(f64, f64)>,
}

/// Of the last sample of each case.
pub fn svg(panels: &[(&Row, &Sample)]) -> Result<String> {
    let curves = Vec::from_iter(panels.iter().map(|(_, sample)| curves(sample)));
    let highest = curves.iter().flatten().flat_map(|it| &it.points).map(|point| point.1);
    // The room above is for the names of the steps.
    let top = 1.35 * highest.fold(1.0, f64::max);
    let (mut text, height) = (String::new(), PANEL_HEIGHT * panels.len() as u32);
    {
        let page = SVGBackend::with_string(&mut text, (WIDTH, height)).into_drawing_area();
        page.fill(&WHITE)?;
        let areas = page.split_evenly((panels.len(), 1));
        for ((area, &(row, sample)), curves) in areas.iter().zip(panels).zip(curves) {
            panel(area, row, sample, curves, top)?;
        }
        page.present()?;
    }
    Ok(text)
}

fn curves(sample: &Sample) -> Vec<Curve> {
    let host = |name, colour, bytes: fn(&MemoryUse) -> u64| {
        let points = sample.memory.iter().map(|(at, memory)| (*at, bytes(memory) as f64 / MIB));
        Curve { name, colour, points: thinned(points.collect()) }
    };
    let mut curves = vec![
        host("resident, with file pages", RGBColor(0, 114, 178), |memory| memory.host_bytes),
        host("private", RGBColor(213, 94, 0), |memory| memory.host_private_bytes),
    ];
    // The device is known only at the end of the load.
    let loaded_at = sample.marks.iter().rfind(|(_, name)| name != "first token").map(|mark| mark.0);
    let (bytes, end) = (sample.figures.get("load_device_change_bytes"), sample.memory.last());
    if let (Some(bytes), Some(loaded_at), Some((end, _))) = (bytes, loaded_at, end) {
        let points = vec![(loaded_at, 0.0), (loaded_at, bytes / MIB), (*end, bytes / MIB)];
        curves.push(Curve {
            name: "device, after the load",
            colour: RGBColor(0, 158, 115),
            points,
        });
    }
    curves
}

/// The highest point in each pixel's time, so that the file stays small and loses no peak.
fn thinned(points: Vec<(f64, f64)>) -> Vec<(f64, f64)> {
    let pixel = points.last().map_or(1.0, |(end, _)| end / f64::from(WIDTH));
    let columns = points.chunk_by(|one, next| (one.0 / pixel).floor() == (next.0 / pixel).floor());
    columns.filter_map(|it| it.iter().copied().max_by(|a, b| a.1.total_cmp(&b.1))).collect()
}

fn panel(
    area: &DrawingArea<SVGBackend, Shift>,
    row: &Row,
    sample: &Sample,
    curves: Vec<Curve>,
    top: f64,
) -> Result<()> {
    let end = sample.memory.last().map_or(1.0, |(end, _)| *end);
    let title = format!("{} on {}", row.case.title(), printable(&row.device_text()));
    let mut chart = ChartBuilder::on(area)
        .caption(title, (FONT, 17))
        .margin(12)
        .margin_bottom(24)
        .x_label_area_size(38)
        .y_label_area_size(58)
        .build_cartesian_2d(0.0..end, 0.0..top)?;
    let mut axes = chart.configure_mesh();
    axes.disable_mesh()
        .label_style((FONT, 14))
        .y_labels(6)
        .y_label_formatter(&|it| format!("{it:.0}"));
    axes.x_desc("seconds since the process was started; a dashed line ends a step")
        .y_desc("MiB")
        .draw()?;

    for (line, (at, names)) in grouped_marks(sample, end).into_iter().enumerate() {
        chart.draw_series(DashedLineSeries::new([(at, 0.0), (at, top)], 4, 4, MARK.into()))?;
        let (side, gap) = if at < 0.6 * end { (HPos::Left, 4) } else { (HPos::Right, -4) };
        let style = (FONT, 14).into_font().color(&MARK).pos(Pos::new(side, VPos::Top));
        let label = Text::new(names.join(", "), (gap, 14 * line as i32), style);
        chart.draw_series([EmptyElement::at((at, top)) + label])?;
    }
    for (column, Curve { name, colour, points }) in (0..).zip(curves) {
        chart.draw_series(LineSeries::new(points, colour.stroke_width(2)))?;
        // Below the axis, where it can cover no curve.
        let (x, y) = (70 + 220 * column, PANEL_HEIGHT as i32 - 18);
        area.draw(&PathElement::new([(x, y + 5), (x + 18, y + 5)], colour.stroke_width(2)))?;
        area.draw(&Text::new(name, (x + 24, y), (FONT, 14)))?;
    }
    Ok(())
}

/// Steps that end too close together to tell apart share the mark of the last.
fn grouped_marks(sample: &Sample, end: f64) -> Vec<(f64, Vec<&str>)> {
    let groups = sample.marks.chunk_by(|one, next| next.0 - one.0 < end / 100.0);
    groups.map(|it| (it[it.len() - 1].0, it.iter().map(|(_, name)| &**name).collect())).collect()
}
