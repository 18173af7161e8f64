//! The pictures of the HTML page, as SVG.

use crate::analysis::grouped;
use crate::analysis::growth::{METRICS, Series};
use crate::analysis::summary::{Summary, label};
use burn_meter::ledger::{Breakdown, Kind};
use burn_meter::{Phase, PhaseRow, Record};
use burn_repro_model::text::{bytes, count, milliseconds};
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

type Drawn = Result<(), Box<dyn std::error::Error>>;

const WIDTH: u32 = 920;
const FONT: (&str, i32) = ("sans-serif", 15);
const TITLE: (&str, i32) = ("sans-serif", 19);
const MIB: f64 = (1 << 20) as f64;
/// Okabe and Ito's palette, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(230, 159, 0),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(120, 120, 120),
];

fn picture(
    height: u32,
    draw: impl FnOnce(&DrawingArea<SVGBackend, Shift>) -> Drawn,
) -> Option<String> {
    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
    area.fill(&WHITE).ok()?;
    draw(&area).ok()?;
    area.present().ok()?;
    drop(area);
    Some(svg)
}

/// Down the right-hand margin, where it hides nothing.
fn legend(area: &DrawingArea<SVGBackend, Shift>, entries: &[(String, RGBAColor)]) -> Drawn {
    for (top, (name, colour)) in (45..).step_by(20).zip(entries) {
        area.draw(&Rectangle::new([(0, top), (14, top + 12)], colour.filled()))?;
        area.draw(&Text::new(name.clone(), (20, top), FONT))?;
    }
    Ok(())
}

/// Plotters cannot lay out an axis that is empty or not finite.
fn upper_end(values: impl Iterator<Item = f64>) -> Option<f64> {
    values.reduce(f64::max).filter(|most| (1e-9..1e18).contains(most))
}

fn mebibytes(value: &f64) -> String {
    if value.fract() == 0.0 {
        format!("{} MiB", count(*value as u64))
    } else {
        format!("{value:.2} MiB")
    }
}

/// Memory over time, with the phases shaded.
pub fn timeline(title: &str, record: &Record) -> Option<String> {
    // A phase without a time is drawn as long as the average one.
    let timed: Vec<f64> = record.phases.iter().filter_map(|row| row.time_ms).collect();
    let usual = if timed.is_empty() { 1.0 } else { timed.iter().sum::<f64>() / timed.len() as f64 };
    let spans: Vec<(f64, f64, &PhaseRow)> = record
        .phases
        .iter()
        .scan(0.0, |now, row| {
            Some((std::mem::replace(now, *now + row.time_ms.unwrap_or(usual)), *now, row))
        })
        .collect();
    let (has_pool, level) =
        (record.run.reserved_bytes.is_some(), |bytes: Option<u64>| Some(bytes? as f64 / MIB));
    let held =
        |row: &PhaseRow| level(if has_pool { row.reserved_bytes } else { row.process_bytes });
    let top = 1.08
        * upper_end(
            record.phases.iter().flat_map(|row| [level(row.peak_bytes), held(row)]).flatten(),
        )?;
    let end = upper_end(spans.iter().map(|span| span.1))?;

    picture(320, |area| {
        let (plot, margin) = area.split_horizontally(WIDTH - 130);
        let mut chart = ChartBuilder::on(&plot)
            .caption(title, TITLE)
            .margin(10)
            .x_label_area_size(28)
            .y_label_area_size(85)
            .build_cartesian_2d(0.0..end, 0.0..top)?;
        let time = |ms: &f64| if timed.is_empty() { String::new() } else { milliseconds(*ms) };
        chart
            .configure_mesh()
            .disable_mesh()
            .label_style(FONT)
            .x_labels(7)
            .y_labels(6)
            .x_label_formatter(&time)
            .y_label_formatter(&mebibytes)
            .draw()?;
        let mut entries = Vec::new();
        for (phase, colour) in
            [(Phase::Setup, 6), (Phase::Forward, 5), (Phase::Backward, 3), (Phase::Optimizer, 2)]
        {
            let (shade, spans) =
                (COLOURS[colour].mix(0.18), spans.iter().filter(|span| span.2.phase == phase));
            chart
                .draw_series(spans.map(|&(from, to, _)| {
                    Rectangle::new([(from, 0.0), (to, top)], shade.filled())
                }))?;
            entries.push((phase.to_string(), shade));
        }
        let at_ends = |of: &dyn Fn(&PhaseRow) -> Option<f64>| {
            spans.iter().filter_map(|&(_, to, row)| Some((to, of(row)?))).collect::<Vec<_>>()
        };
        let throughout = |of: &dyn Fn(&PhaseRow) -> Option<f64>| {
            spans
                .iter()
                .filter_map(|&(from, to, row)| Some([(from, of(row)?), (to, of(row)?)]))
                .flatten()
                .collect::<Vec<_>>()
        };
        let lines = [
            if has_pool {
                ("reserved", throughout(&held), 4)
            } else {
                ("resident", at_ends(&held), 4)
            },
            ("phase's peak", throughout(&|row| level(row.peak_bytes)), 1),
            ("live", [vec![(0.0, 0.0)], at_ends(&|row| level(row.live_bytes))].concat(), 0),
        ];
        for (name, points, colour) in lines {
            chart.draw_series(LineSeries::new(points, COLOURS[colour].stroke_width(2)))?;
            entries.push((name.to_owned(), COLOURS[colour].to_rgba()));
        }
        legend(&margin, &entries)
    })
}

/// Memory over time, stacked by kind.
pub fn by_kind(title: &str, breakdown: &Breakdown) -> Option<String> {
    let up_to = |layers: usize, held: &[u64; 8]| {
        held[..layers].iter().map(|bytes| *bytes as f64 / MIB).sum::<f64>()
    };
    let top = 1.08 * upper_end(breakdown.timeline.iter().map(|(_, held)| up_to(held.len(), held)))?;
    let end = upper_end(breakdown.timeline.iter().map(|(time, _)| *time))?;
    picture(340, |area| {
        let (plot, margin) = area.split_horizontally(WIDTH - 200);
        let mut chart = ChartBuilder::on(&plot)
            .caption(title, TITLE)
            .margin(10)
            .x_label_area_size(28)
            .y_label_area_size(85)
            .build_cartesian_2d(0.0..end, 0.0..top)?;
        let time = |ms: &f64| milliseconds(*ms);
        chart
            .configure_mesh()
            .disable_mesh()
            .label_style(FONT)
            .x_labels(7)
            .y_labels(6)
            .x_label_formatter(&time)
            .y_label_formatter(&mebibytes)
            .draw()?;
        let mut entries = Vec::new();
        // From the top down, so that each kind covers the foot of the one above it.
        for (at, kind) in Kind::ALL.into_iter().enumerate().rev() {
            let colour = [6, 0, 5, 4, 2, 3, 1].get(at).map_or(BLACK, |colour| COLOURS[*colour]);
            let starts = [0.0].into_iter().chain(breakdown.timeline.iter().map(|(time, _)| *time));
            let steps = starts
                .zip(&breakdown.timeline)
                .flat_map(|(from, (to, held))| [from, *to].map(|time| (time, up_to(at + 1, held))));
            chart.draw_series(AreaSeries::new(steps, 0.0, colour))?;
            entries.push((kind.label().to_owned(), colour.to_rgba()));
        }
        legend(&margin, &entries)
    })
}

/// Peak and step time of every backend and variant, one picture per scenario and size.
pub fn side_by_side(summaries: &[Summary]) -> Vec<Option<String>> {
    let draw = |rows: Vec<&Summary>| {
        picture(70 + 30 * rows.len() as u32, |area| {
            let panels = area.split_evenly((1, 2));
            let (name, peak) = (&rows[0].first().scenario, |row: &Summary| {
                row.bytes(|run| run.peak_bytes).map(|peak| peak as f64)
            });
            bars(&panels[0], &format!("{name}: peak memory"), &rows, peak, |peak| {
                bytes(peak as u64)
            })?;
            bars(&panels[1], "time per step", &rows, |row| Some(row.step()?.median), milliseconds)
        })
    };
    grouped(summaries, |summary| (&summary.first().scenario, &summary.first().settings))
        .into_iter()
        .map(draw)
        .collect()
}

fn bars(
    area: &DrawingArea<SVGBackend, Shift>,
    title: &str,
    rows: &[&Summary],
    of: fn(&Summary) -> Option<f64>,
    show: fn(f64) -> String,
) -> Drawn {
    let Some(most) = upper_end(rows.iter().filter_map(|row| of(row))) else { return Ok(()) };
    let mut chart = ChartBuilder::on(area)
        .caption(title, TITLE)
        .margin(10)
        .build_cartesian_2d(-0.7 * most..1.4 * most, rows.len() as f64..0.0)?;
    let anchored = |side| TextStyle::from(FONT.into_font()).pos(Pos::new(side, VPos::Center));
    for (at, row) in rows.iter().enumerate() {
        let (middle, value) = (at as f64 + 0.5, of(row));
        let (length, colour) =
            (value.unwrap_or(0.0), COLOURS[if row.first().variant == "lean" { 2 } else { 0 }]);
        chart.draw_series([Rectangle::new(
            [(0.0, middle - 0.35), (length, middle + 0.35)],
            colour.filled(),
        )])?;
        let figure = value.map_or_else(
            || row.failure().map_or_else(String::new, |run| run.status.to_string()),
            show,
        );
        chart.draw_series([
            Text::new(label(row.first()), (-0.03 * most, middle), anchored(HPos::Right)),
            Text::new(figure, (length + 0.03 * most, middle), anchored(HPos::Left)),
        ])?;
    }
    Ok(())
}

/// One picture for each swept key and metric.
pub fn sweeps(series: &[Series]) -> Vec<Option<String>> {
    let mut pictures = Vec::new();
    for (along, metric) in grouped(series, |series| &series.key)
        .iter()
        .flat_map(|along| METRICS.iter().map(move |metric| (along, metric)))
    {
        let curve = |series: &&Series| {
            series
                .measured(metric)
                .iter()
                .map(|(point, value)| (point.value as f64, *value))
                .collect::<Vec<_>>()
        };
        let curves: Vec<_> = along.iter().map(curve).collect();
        let ends = [|p: &(f64, f64)| p.0, |p: &(f64, f64)| p.1]
            .map(|axis| upper_end(curves.iter().flatten().map(axis)));
        let [Some(right), Some(top)] = ends else { continue };
        pictures.push(picture(300, |area| {
            let (plot, margin) = area.split_horizontally(WIDTH - 190);
            let title = format!("{} over {}", metric.name, along[0].key);
            let mut chart = ChartBuilder::on(&plot)
                .caption(title, TITLE)
                .margin(10)
                .x_label_area_size(28)
                .y_label_area_size(85)
                .build_cartesian_2d(0.0..1.05 * right, 0.0..1.1 * top)?;
            let (key, value) = (|key: &f64| format!("{key}"), |value: &f64| (metric.show)(*value));
            chart
                .configure_mesh()
                .max_light_lines(0)
                .label_style(FONT)
                .x_labels(7)
                .y_labels(6)
                .x_label_formatter(&key)
                .y_label_formatter(&value)
                .draw()?;
            let mut entries = Vec::new();
            for ((series, curve), colour) in along.iter().zip(&curves).zip(COLOURS.iter().cycle()) {
                chart.draw_series(
                    LineSeries::new(curve.clone(), colour.filled().stroke_width(2)).point_size(3),
                )?;
                entries.push((series.name.clone(), colour.to_rgba()));
            }
            legend(&margin, &entries)
        }));
    }
    pictures
}
