//! A table as an SVG image: a panel for each metric that was measured at several scales.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::coord::combinators::BindKeyPoints;
use plotters::prelude::*;

use super::{Row, Scale, Table};

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

const FONT: &str = "sans-serif";
const HEADER_HEIGHT: u32 = 70;

// Blues for the subjects and warm colours for the baselines, from Okabe and Ito's palette, which
// readers who are colour-blind can tell apart.
const SUBJECT_COLOURS: [RGBColor; 2] = [RGBColor(0, 114, 178), RGBColor(86, 180, 233)];
const BASELINE_COLOURS: [RGBColor; 4] =
    [RGBColor(213, 94, 0), RGBColor(230, 159, 0), RGBColor(204, 121, 167), RGBColor(0, 158, 115)];

/// `None` if the table has no curve.
pub(super) fn draw(table: &Table) -> Result<Option<String>> {
    let has_curve =
        |rows: &&[Row]| (0..table.providers.len()).any(|provider| curve(rows, provider).len() > 1);
    let panels: Vec<_> =
        table.rows.chunk_by(|a, b| a.metric == b.metric).filter(has_curve).collect();
    // Metrics that are measured together come in pairs, each of which gets a column.
    let (lines, columns, (width, height)) = match panels.len() {
        0 => return Ok(None),
        1 => (1, 1, (760, 400)),
        2 => (1, 2, (400, 300)),
        count => (2, count.div_ceil(2), (340, 260)),
    };

    let mut svg = String::new();
    {
        let size = (width * columns as u32, HEADER_HEIGHT + height * lines as u32);
        let image = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        image.fill(&WHITE)?;
        let (header, body) = image.split_vertically(HEADER_HEIGHT);
        draw_header(&header, table)?;
        let areas = body.split_evenly((lines, columns));
        for (index, rows) in panels.iter().enumerate() {
            let area = &areas[index % lines * columns + index / lines];
            draw_panel(area, table, rows, range(table, rows))?;
        }
        image.present()?;
    }
    Ok(Some(svg))
}

fn colour(table: &Table, provider: usize) -> RGBColor {
    match provider.checked_sub(table.subjects) {
        None => SUBJECT_COLOURS[provider % SUBJECT_COLOURS.len()],
        Some(baseline) => BASELINE_COLOURS[baseline % BASELINE_COLOURS.len()],
    }
}

/// The place of a row on a logarithmic axis, in hundredths of a doubling. 0 lies where 1 would.
fn position(row: &Row) -> Option<i32> {
    let (Scale::Bytes(count) | Scale::Peers(count) | Scale::Threads(count)) = row.scale?;
    Some(((count.max(1) as f64).log2() * 100.0) as i32)
}

/// A provider's medians, leaving out what a logarithmic axis cannot show.
fn curve(rows: &[Row], provider: usize) -> Vec<(i32, f64)> {
    let point = |row: &Row| Some((position(row)?, row.outcomes[provider].summary()?.median));
    let mut points: Vec<_> = rows.iter().filter_map(point).filter(|&(_, y)| y > 0.0).collect();
    points.sort_by_key(|&(x, _)| x);
    points
}

/// Whole decades that hold every median of the panel's unit, so that panels can be compared.
fn range(table: &Table, panel: &[Row]) -> (f64, f64) {
    let rows = table.rows.iter().filter(|row| row.metric.unit == panel[0].metric.unit);
    let medians = rows.flat_map(|row| &row.outcomes).filter_map(|o| Some(o.summary()?.median));
    let medians = medians.filter(|&median| median > 0.0);
    let (low, high) = (medians.clone().fold(f64::MAX, f64::min), medians.fold(0.0, f64::max));
    (10_f64.powf(low.log10().floor()), 10_f64.powf(high.log10().floor() + 1.0))
}

fn draw_header(area: &Area, table: &Table) -> Result<()> {
    let better = if table.rows[0].metric.unit.more_is_better() { "higher" } else { "lower" };
    let title = format!("{}: medians, {better} is better", table.title);
    area.draw(&Text::new(title, (16, 12), (FONT, 22)))?;

    let mut x = 16;
    for (index, name) in table.providers.iter().enumerate() {
        let is_absent = table.rows.iter().all(|row| row.outcomes[index].summary().is_none());
        let label = if is_absent { format!("{name} (not measured)") } else { name.clone() };
        let style = colour(table, index).stroke_width(3);
        area.draw(&PathElement::new([(x, 52), (x + 22, 52)], style))?;
        area.draw(&Text::new(label.as_str(), (x + 28, 46), (FONT, 17)))?;
        x += 52 + 8 * label.len() as i32;
    }
    Ok(())
}

fn draw_panel(area: &Area, table: &Table, rows: &[Row], (low, high): (f64, f64)) -> Result<()> {
    let ticks: Vec<_> = rows.iter().filter_map(position).collect();
    let (left, right) = ticks.iter().fold((i32::MAX, 0), |(l, r), &x| (l.min(x), r.max(x)));
    let decades = std::iter::successors(Some(low), |decade| Some(decade * 10.0));
    let decades = decades.take_while(|&decade| decade < high * 2.0).collect();
    let label = |x: &i32| match rows.iter().find(|row| position(row) == Some(*x)) {
        Some(Row { scale: Some(Scale::Peers(count) | Scale::Threads(count)), .. }) => {
            count.to_string()
        }
        Some(Row { scale: Some(scale), .. }) => scale.to_string(),
        _ => String::new(),
    };

    let mut chart = ChartBuilder::on(area)
        .caption(&rows[0].metric.name, (FONT, 17))
        .margin(10)
        .margin_right(24)
        .x_label_area_size(40)
        .y_label_area_size(58)
        .build_cartesian_2d(
            (left - 30..right + 30).with_key_points(ticks),
            (low..high).log_scale().with_key_points(decades),
        )?;
    chart
        .configure_mesh()
        .bold_line_style(BLACK.mix(0.12))
        .light_line_style(TRANSPARENT)
        .label_style((FONT, 14))
        .x_desc(match rows[0].scale {
            Some(Scale::Peers(_)) => "peers",
            Some(Scale::Threads(_)) => "threads",
            _ => "message size",
        })
        .y_desc(rows[0].metric.unit.symbol())
        .x_label_formatter(&label)
        .y_label_formatter(&|y| format!("{}", *y as f32))
        .draw()?;

    // Subjects last, so that they lie on top.
    for provider in (0..table.providers.len()).rev() {
        let style = colour(table, provider).filled().stroke_width(2);
        chart.draw_series(LineSeries::new(curve(rows, provider), style).point_size(3))?;
    }
    Ok(())
}
