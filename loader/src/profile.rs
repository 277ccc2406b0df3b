//! Where the time of a model's calls has gone, as a table and as a trace.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::Duration;
use std::{fmt, io};

use aotload_abi::{ProfileKind, ProfileLine, Recording};
use serde_json::{Value, json};

/// Of the table. The rest are summed.
const MOST_LINES: usize = 25;
const KINDS: [(ProfileKind, &str); 4] = [
    (ProfileKind::Operator, "operators"),
    (ProfileKind::Kernel, "kernels"),
    (ProfileKind::Waiting, "waiting"),
    (ProfileKind::Other, "other"),
];

/// From [`Model::take_profile`](crate::Model::take_profile). It displays as a table.
///
/// ```
/// # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))?;
/// use aotload::{LoadOptions, Tensor};
///
/// // SAFETY: we trust this artifact.
/// let mut model = unsafe { LoadOptions::new().profile(true).load("fixtures/demo/stories.pt2") }?;
/// model.run(&[Tensor::from_slice(&[1, 2], &[0, 48])?, Tensor::from_slice(&[2], &[0, 1])?])?;
/// let profile = model.take_profile().unwrap();
/// assert!(profile.lines.iter().any(|line| line.name == "mm_out"));
/// println!("{profile}");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Profile {
    /// How many calls it covers.
    pub calls: u64,
    /// Their time, with the checks of their inputs, which no line has.
    pub duration: Duration,
    /// The longest first.
    pub lines: Vec<ProfileLine>,
    recordings: Vec<Recording>,
}

fn kind_of(line: &ProfileLine) -> &'static str {
    KINDS.iter().find(|it| it.0 == line.kind).map_or("", |it| it.1)
}

impl Profile {
    pub(crate) fn of((calls, duration): (u64, Duration), recordings: Vec<Recording>) -> Self {
        let (mut lines, mut places) = (Vec::<ProfileLine>::new(), HashMap::new());
        for line in recordings.iter().flat_map(|it| &it.lines).filter(|it| it.count > 0) {
            let at = *places.entry((line.kind, &line.name, &line.shapes)).or_insert(lines.len());
            let Some(sum) = lines.get_mut(at) else {
                lines.push(line.clone());
                continue;
            };
            (sum.count, sum.duration) = (sum.count + line.count, sum.duration + line.duration);
            sum.multiply_adds = sum.multiply_adds.saturating_add(line.multiply_adds);
            sum.weight_bytes = sum.weight_bytes.saturating_add(line.weight_bytes);
        }
        lines.sort_by_key(|line| Reverse(line.duration));
        Self { calls, duration, lines, recordings }
    }

    /// As JSON in Chrome's trace format, which Perfetto opens. It has a runner's first million events.
    pub fn write_trace(&self, mut out: impl io::Write) -> io::Result<()> {
        let origin = self.recordings.iter().filter_map(|it| Some(it.spans.first()?.start)).min();
        let micros = |it: Duration| it.as_nanos() as f64 / 1e3;
        let mut separator = "";
        write!(out, "{{\"traceEvents\":[")?;
        for (runner, Recording { lines, spans }) in self.recordings.iter().enumerate() {
            for span in spans {
                let (line, start) = (&lines[span.line], span.start - origin.unwrap_or(span.start));
                let event = json!({
                    "name": line.name, "cat": kind_of(line), "ph": "X", "pid": 1, "tid": runner + 1,
                    "ts": micros(start), "dur": micros(span.duration), "args": {"shapes": shapes_of(line)},
                });
                write!(out, "{}\n{event}", std::mem::replace(&mut separator, ","))?;
            }
        }
        writeln!(out, "]}}")?;
        out.flush()
    }

    /// Under the names that the command and Python give it.
    #[doc(hidden)]
    pub fn to_json(&self) -> Value {
        let line = |it: &ProfileLine| {
            json!({
                "kind": format!("{:?}", it.kind).to_lowercase(), "name": it.name, "shapes": it.shapes, "count": it.count,
                "seconds": it.duration.as_secs_f64(), "multiply_adds": it.multiply_adds, "weight_bytes": it.weight_bytes,
            })
        };
        json!({"calls": self.calls, "seconds": self.duration.as_secs_f64(), "lines": Value::from_iter(self.lines.iter().map(line))})
    }
}

fn shapes_of(line: &ProfileLine) -> String {
    let shape = |sizes: &Vec<usize>| Vec::from_iter(sizes.iter().map(usize::to_string)).join("x");
    Vec::from_iter(line.shapes.iter().filter(|it| !it.is_empty()).map(shape)).join(", ")
}

impl fmt::Display for Profile {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let millis = |it: Duration| 1e3 * it.as_secs_f64();
        let share =
            |it: Duration| 100.0 * millis(it) / millis(self.duration).max(f64::MIN_POSITIVE);
        let of_kind = |(kind, name): (ProfileKind, &str)| {
            let time: Duration =
                self.lines.iter().filter(|it| it.kind == kind).map(|it| it.duration).sum();
            (!time.is_zero()).then(|| format!("{name} {:.1}%", share(time)))
        };
        let (kinds, plural) = (
            Vec::from_iter(KINDS.into_iter().filter_map(of_kind)),
            if self.calls == 1 { "" } else { "s" },
        );
        writeln!(
            out,
            "{} call{plural} in {:.3} ms: {}",
            self.calls,
            millis(self.duration),
            kinds.join(", ")
        )?;
        write!(out, "        ms   share    count  GFLOP/s    GB/s")?;
        for line in self.lines.iter().take(MOST_LINES) {
            let rate = |it: f64| {
                if it > 0.0 {
                    format!("{:.1}", it / 1e6 / millis(line.duration))
                } else {
                    String::new()
                }
            };
            let (flops, bytes) =
                (rate(2.0 * line.multiply_adds as f64), rate(line.weight_bytes as f64));
            let (time, count) = (millis(line.duration), line.count);
            // A file's own texts cannot steer the terminal.
            let what =
                format!("{}  {}", line.name.replace(char::is_control, "\u{fffd}"), shapes_of(line));
            write!(
                out,
                "\n{time:10.3} {:6.1}% {count:8} {flops:>8} {bytes:>7}  {}",
                share(line.duration),
                what.trim_end()
            )?;
        }
        match self.lines.get(MOST_LINES..).filter(|rest| !rest.is_empty()) {
            Some(rest) => {
                let time = rest.iter().map(|it| it.duration).sum();
                write!(
                    out,
                    "\n{:10.3} {:6.1}% {:26} {} more lines",
                    millis(time),
                    share(time),
                    "",
                    rest.len()
                )
            }
            None => Ok(()),
        }
    }
}
