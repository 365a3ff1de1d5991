use std::collections::BTreeMap;

use plotters::prelude::*;

use super::journal::Entry;
use crate::comm::Failure;

const PANEL: (u32, u32) = (480, 320);
const COLUMNS: usize = 2;
/// More would not show.
const MAX_POINTS: usize = 1000;

/// Keeps the span of an axis finite.
const MAX_VALUE: f64 = 1e100;

/// An SVG with a panel for each metric, and in it a curve over the steps for each split.
pub(super) fn curves(entries: &[Entry]) -> Result<String, Failure> {
    let mut panels = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
    for Entry { step, split, metrics, .. } in entries {
        for (name, &value) in metrics {
            panels
                .entry(name)
                .or_default()
                .entry(split)
                .or_default()
                .push((*step, value.clamp(-MAX_VALUE, MAX_VALUE)));
        }
    }
    let (mut svg, rows) = (String::new(), panels.len().div_ceil(COLUMNS).max(1));
    let size = (PANEL.0 * COLUMNS as u32, PANEL.1 * rows as u32);
    let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
    page.fill(&WHITE)?;
    let last = entries.iter().map(|entry| entry.step).max().unwrap_or(0).max(1);
    for (area, (name, splits)) in page.split_evenly((rows, COLUMNS)).iter().zip(panels) {
        let values = || splits.values().flatten().map(|point| point.1);
        let (low, high) =
            (values().fold(f64::INFINITY, f64::min), values().fold(f64::NEG_INFINITY, f64::max));
        let margin = ((high - low) * 0.05).max(high.abs() * 1e-3).max(1e-12);
        let mut chart = ChartBuilder::on(area)
            .caption(name.escape_debug().to_string(), ("sans-serif", 18))
            .margin(12)
            .x_label_area_size(32)
            .y_label_area_size(64)
            .build_cartesian_2d(0..last, low - margin..high + margin)?;
        chart
            .configure_mesh()
            .x_desc("step")
            .x_labels(6)
            .y_labels(6)
            .light_line_style(TRANSPARENT)
            .draw()?;
        for (split, points) in &splits {
            let colour = match split.as_str() {
                "train" => RGBColor(0, 114, 178),
                "validation" => RGBColor(213, 94, 0),
                _ => RGBColor(0, 158, 115),
            };
            let thinned = points.iter().copied().rev().step_by(points.len().div_ceil(MAX_POINTS));
            let line = LineSeries::new(thinned, colour.filled()).point_size(if points.len() < 50 {
                2
            } else {
                0
            });
            let key = move |(x, y)| PathElement::new([(x, y), (x + 16, y)], colour);
            chart.draw_series(line)?.label(*split).legend(key);
        }
        chart.configure_series_labels().background_style(WHITE.mix(0.8)).draw()?;
    }
    page.present()?;
    drop(page);
    Ok(svg)
}
