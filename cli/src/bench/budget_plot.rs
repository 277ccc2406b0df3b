//! Draws the speed of decoding against the budget: a panel for each case that has several budgets.

use anyhow::{Result, ensure};
use plotters::prelude::*;

use super::metrics::Unit;
use super::plot::{FONT, PANEL_HEIGHT, WIDTH};
use super::{Case, Row};

const GIB: f64 = (1 << 30) as f64;
const COLOUR: RGBColor = RGBColor(0, 114, 178);

pub fn svg(rows: &[Row]) -> Result<String> {
    let point = |row: &Row| {
        Some((row.case.memory? as f64 / GIB, row.metrics.get("decode_tokens_per_second")?.median))
    };
    let apart_from_budget = |row: &Row| Case { memory: None, ..row.case.clone() };
    let cases = rows.chunk_by(|one, next| apart_from_budget(one) == apart_from_budget(next));
    let curves = cases
        .map(|rows| (apart_from_budget(&rows[0]), Vec::from_iter(rows.iter().filter_map(point))));
    let curves = Vec::from_iter(curves.filter(|(_, points)| !points.is_empty()));
    ensure!(!curves.is_empty(), "no case has generated tokens, so there is no speed to draw");
    let (mut text, height) = (String::new(), PANEL_HEIGHT * curves.len() as u32);
    {
        let page = SVGBackend::with_string(&mut text, (WIDTH, height)).into_drawing_area();
        page.fill(&WHITE)?;
        for (area, (case, mut points)) in page.split_evenly((curves.len(), 1)).iter().zip(curves) {
            points.sort_by(|one, other| one.0.total_cmp(&other.0));
            let (right, top) =
                points.iter().fold((0.0, 0.0), |(x, y), it| (it.0.max(x), it.1.max(y)));
            let mut chart = ChartBuilder::on(area)
                .caption(case.title(), (FONT, 17))
                .margin(12)
                .x_label_area_size(38)
                .y_label_area_size(58)
                .build_cartesian_2d(0.0..1.08 * right, 0.0..1.2 * top)?;
            let mut axes = chart.configure_mesh();
            axes.disable_mesh().label_style((FONT, 14)).y_labels(6);
            axes.x_desc("--memory, GiB").y_desc("decoded tokens/s").draw()?;
            chart.draw_series(LineSeries::new(points.clone(), COLOUR.stroke_width(2)))?;
            chart.draw_series(points.into_iter().map(|point| {
                let label =
                    Text::new(Unit::TokensPerSecond.number(point.1), (-14, -22), (FONT, 14));
                EmptyElement::at(point) + Circle::new((0, 0), 4, COLOUR.filled()) + label
            }))?;
        }
        page.present()?;
    }
    Ok(text)
}
