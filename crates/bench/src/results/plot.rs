//! One metric of an experiment as SVG: lines for a sweep, and otherwise bars.
//!
//! There is no background, and all colours are middle tones, so it reads on light and dark pages.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::element::DashedPathElement;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};
use twinpath_cli::bench::Mode;

use super::text::{clipped, figure, plain};
use super::{Better, Metric, Outcome, Row, Summary};

const WIDTH: i32 = 560;
const LINES_HEIGHT: i32 = 300;
/// Of a bar, and of a line of the legend.
const PITCH: i32 = 22;
const TOP: i32 = 48;
const LONGEST_NAME: usize = 32;
const INK: RGBColor = RGBColor(0x76, 0x7d, 0x87);
const COLOURS: [RGBColor; 12] = [
    RGBColor(0x2f, 0x81, 0xd6),
    RGBColor(0xe0, 0x7b, 0x1a),
    RGBColor(0x1f, 0x9e, 0x74),
    RGBColor(0xc7, 0x5b, 0xa8),
    RGBColor(0x86, 0x6b, 0xe0),
    RGBColor(0x22, 0xae, 0xc4),
    RGBColor(0xd9, 0x48, 0x48),
    RGBColor(0xb5, 0x9a, 0x10),
    RGBColor(0xa0, 0x70, 0x50),
    RGBColor(0x72, 0xa8, 0x32),
    RGBColor(0xe8, 0x84, 0x94),
    RGBColor(0x5c, 0x7f, 0x99),
];
const BASELINE_COLOUR: RGBColor = RGBColor(0x90, 0x96, 0x9e);

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// A row that has the metric.
struct Mark<'a> {
    row: &'a Row,
    summary: Summary,
    limited: bool,
    colour: RGBColor,
    /// Whether an earlier contender has the same colour.
    dashed: bool,
}

impl Outcome {
    /// `None` if no row has such figures.
    pub fn plot(&self, metric: &Metric) -> Result<Option<String>> {
        let marks = self.marks(metric);
        let Some(first) = marks.first() else {
            return Ok(None);
        };
        let sweep = self.parameter.as_ref();
        let sweep = sweep.filter(|_| marks.iter().any(|mark| mark.row.at != first.row.at));
        let height = match sweep {
            Some(_) => LINES_HEIGHT.max(TOP + PITCH * (series(&marks).len() as i32 + 1)),
            None => TOP + PITCH * marks.len() as i32 + 30,
        };
        let mut svg = String::new();
        {
            let size = (WIDTH as u32, height as u32);
            let area = SVGBackend::with_string(&mut svg, size).into_drawing_area();
            let mut title = format!("{}: {} ({})", self.name, metric.name, metric.unit);
            match sweep {
                Some(parameter) => {
                    let axis = format!("{} {}", parameter.name, parameter.unit);
                    lines(&area, &marks, axis.trim(), parameter.logarithmic)?;
                }
                None => {
                    title.extend(self.place(first.row).map(|place| format!(", at {place}")));
                    bars(&area, &marks)?;
                }
            }
            caption(&area, &title, metric, &marks)?;
            area.present()?;
        }
        Ok(Some(svg))
    }

    fn marks(&self, metric: &Metric) -> Vec<Mark<'_>> {
        let usual = |row: &Row| self.usual_colour(&row.contender);
        let reserved: Vec<_> = self.rows.iter().filter_map(usual).collect();
        let mut spare = COLOURS
            .into_iter()
            .filter(|it| !reserved.contains(it))
            .cycle();
        let mut marks: Vec<Mark> = Vec::new();
        for row in &self.rows {
            let Some(summary) = row.summary(&metric.name) else {
                continue;
            };
            let known = marks.iter().find(|it| it.row.contender == row.contender);
            let (colour, dashed) = known.map(|it| (it.colour, it.dashed)).unwrap_or_else(|| {
                let colour = usual(row).or_else(|| spare.next()).unwrap_or(INK);
                (colour, marks.iter().any(|it| it.colour == colour))
            });
            marks.push(Mark {
                row,
                summary,
                limited: row.is_generator_limited(&metric.name),
                colour,
                dashed,
            });
        }
        marks
    }

    /// A mode, an engine and another program that is the baseline each look the same in every plot.
    fn usual_colour(&self, contender: &str) -> Option<RGBColor> {
        let mode = Mode::ALL.iter().position(|it| it.contender() == contender);
        let engine = || {
            ["kernel", "user"]
                .iter()
                .position(|it| contender.ends_with(it))
        };
        let is_baseline = self.baseline.as_deref() == Some(contender);
        let own = mode
            .or_else(engine)
            .map(|number| COLOURS[number % COLOURS.len()]);
        own.or(is_baseline.then_some(BASELINE_COLOUR))
    }
}

fn font(size: u32, side: HPos) -> TextStyle<'static> {
    let style = ("sans-serif", size).into_font().color(&INK);
    style.pos(Pos::new(side, VPos::Center))
}

fn write(area: &Area, text: &str, at: (i32, i32), side: HPos) -> Result<()> {
    Ok(area.draw_text(&plain(text), &font(15, side), at)?)
}

/// The room that the widest contender's name needs.
fn name_width(marks: &[Mark]) -> i32 {
    let lengths = marks.iter().map(|mark| mark.name().chars().count());
    lengths.max().unwrap_or(0) as i32 * 13 / 2 + 14
}

impl Mark<'_> {
    fn name(&self) -> String {
        clipped(&self.row.contender, LONGEST_NAME)
    }

    fn at(&self) -> f64 {
        self.row.at.unwrap_or(0.0)
    }
}

fn caption(area: &Area, title: &str, metric: &Metric, marks: &[Mark]) -> Result<()> {
    let bold = ("sans-serif", 16, FontStyle::Bold).into_font().color(&INK);
    area.draw_text(&clipped(title, 68), &bold, (2, 4))?;
    let better = match metric.better {
        Better::Higher => Some("higher is better"),
        Better::Lower => Some("lower is better"),
        Better::Neither => None,
    };
    let has_spread = marks
        .iter()
        .any(|it| it.summary.lowest < it.summary.highest);
    let spread = has_spread.then_some("whiskers span the repeats");
    let limited = marks.iter().any(|mark| mark.limited);
    let limited = limited.then_some("hollow: the generator was the limit");
    let parts: Vec<_> = [better, spread, limited].into_iter().flatten().collect();
    Ok(area.draw_text(&parts.join(" · "), &font(14, HPos::Left), (2, 28))?)
}

/// From zero to a little beyond the highest repeat.
fn value_range(marks: &[Mark]) -> std::ops::Range<f64> {
    let highest = marks.iter().map(|mark| mark.summary.highest);
    0.0..1.05 * highest.fold(1e-3, f64::max)
}

/// With `k` and `M`, and no zeros that do not count.
fn short(value: f64) -> String {
    let (value, suffix) = match value.abs() {
        1e6.. => (value / 1e6, "M"),
        1e3.. => (value / 1e3, "k"),
        _ => (value, ""),
    };
    format!("{}{suffix}", (value * 1e4).round() / 1e4)
}

fn bars(area: &Area, marks: &[Mark]) -> Result<()> {
    let mut chart = ChartBuilder::on(area)
        .margin_top(TOP - 4)
        .margin_left(name_width(marks))
        .margin_right(50)
        .x_label_area_size(30)
        .build_cartesian_2d(value_range(marks), marks.len() as f64..0.0)?;
    (chart.configure_mesh().disable_y_mesh().max_light_lines(0))
        .bold_line_style(INK.mix(0.22))
        .axis_style(INK.mix(0.6))
        .x_labels(7)
        .x_label_formatter(&|value| short(*value))
        .label_style(font(15, HPos::Center))
        .draw()?;
    for (place, mark) in marks.iter().enumerate() {
        let pixel = |value: f64| chart.backend_coord(&(value.max(0.0), place as f64 + 0.5));
        let Summary {
            median,
            lowest,
            highest,
            ..
        } = mark.summary;
        let ((zero, y), [end, low, high]) =
            (pixel(0.0), [median, lowest, highest].map(|it| pixel(it).0));
        let corners = [(zero, y - 7), (end, y + 7)];
        let fill = if mark.limited { 0.12 } else { 0.65 };
        area.draw(&Rectangle::new(corners, mark.colour.mix(fill).filled()))?;
        if mark.limited {
            area.draw(&Rectangle::new(corners, mark.colour))?;
        }
        if low < high {
            let whisker = [
                (low, -4),
                (low, 4),
                (low, 0),
                (high, 0),
                (high, -4),
                (high, 4),
            ];
            let style = INK.stroke_width(2);
            area.draw(&PathElement::new(whisker.map(|(x, dy)| (x, y + dy)), style))?;
        }
        let value = format!("{}{}", if mark.limited { ">" } else { "" }, figure(median));
        write(area, &mark.name(), (zero - 8, y), HPos::Right)?;
        write(area, &value, (high + 6, y), HPos::Left)?;
    }
    Ok(())
}

/// Each contender's marks from left to right; the highest line first.
fn series<'a>(marks: &'a [Mark<'a>]) -> Vec<Vec<&'a Mark<'a>>> {
    let mut sorted: Vec<_> = marks.iter().collect();
    sorted.sort_by(|a, b| (a.row.contender.cmp(&b.row.contender)).then(a.at().total_cmp(&b.at())));
    let lines = sorted.chunk_by(|a, b| a.row.contender == b.row.contender);
    let mut lines: Vec<_> = lines.map(<[_]>::to_vec).collect();
    let mean =
        |line: &[&Mark]| line.iter().map(|it| it.summary.median).sum::<f64>() / line.len() as f64;
    lines.sort_by(|a, b| mean(b).total_cmp(&mean(a)));
    lines
}

fn lines(area: &Area, marks: &[Mark], axis: &str, logarithmic: bool) -> Result<()> {
    let mut places: Vec<_> = marks.iter().map(Mark::at).collect();
    places.sort_by(f64::total_cmp);
    places.dedup();
    // A logarithmic axis has zero half a decade before its first value.
    let least = places.iter().find(|&&at| at > 0.0).unwrap_or(&1.0) / 3.0;
    let x = |at: f64| {
        if logarithmic {
            at.max(least).log10()
        } else {
            at
        }
    };
    let (first, last) = (x(places[0]), x(places[places.len() - 1]));
    let margin = (0.04 * (last - first)).max(1e-9 * (1.0 + last.abs()));
    let legend = WIDTH - name_width(marks) - 20;
    let mut chart = ChartBuilder::on(area)
        .margin_top(TOP)
        .margin_right(WIDTH - legend + 14)
        .margin_bottom(42)
        .y_label_area_size(44)
        .build_cartesian_2d(first - margin..last + margin, value_range(marks))?;
    (chart.configure_mesh().disable_x_mesh().max_light_lines(0))
        .bold_line_style(INK.mix(0.22))
        .axis_style(TRANSPARENT)
        .x_labels(0)
        .y_labels(7)
        .y_label_formatter(&|value| short(*value))
        .label_style(font(15, HPos::Right))
        .draw()?;
    let pixel = |at: f64, value: f64| chart.backend_coord(&(x(at), value.max(0.0)));

    let (mut free, floor) = (i32::MIN, pixel(places[0], 0.0).1);
    for &at in &places {
        let (label, (middle, _)) = (short(at), pixel(at, 0.0));
        area.draw(&PathElement::new(
            [(middle, floor), (middle, floor + 4)],
            INK,
        ))?;
        let half = 4 * label.len() as i32 + 1;
        if middle - half >= free {
            write(area, &label, (middle, floor + 14), HPos::Center)?;
            free = middle + half;
        }
    }
    write(
        area,
        &clipped(axis, 40),
        ((44 + legend) / 2, floor + 32),
        HPos::Center,
    )?;

    for (place, own) in series(marks).into_iter().enumerate() {
        let middle = |mark: &Mark| pixel(mark.at(), mark.summary.median);
        let (colour, y) = (own[0].colour, TOP + 8 + PITCH * place as i32);
        let path = own.iter().map(|mark| middle(mark)).collect();
        for path in [path, vec![(legend, y), (legend + 16, y)]] {
            let style = colour.stroke_width(2);
            match own[0].dashed {
                true => area.draw(&DashedPathElement::new(path, 6, 4, style))?,
                false => area.draw(&PathElement::new(path, style))?,
            }
        }
        write(area, &own[0].name(), (legend + 22, y), HPos::Left)?;
        for mark in own {
            let [(x, low), (_, high)] =
                [mark.summary.lowest, mark.summary.highest].map(|it| pixel(mark.at(), it));
            if low != high {
                let whisker = [
                    (-3, low),
                    (3, low),
                    (0, low),
                    (0, high),
                    (-3, high),
                    (3, high),
                ];
                area.draw(&PathElement::new(
                    whisker.map(|(dx, y)| (x + dx, y)),
                    colour,
                ))?;
            }
            area.draw(&match mark.limited {
                true => Circle::new(middle(mark), 6, colour.stroke_width(1)),
                false => Circle::new(middle(mark), 3, colour.filled()),
            })?;
        }
    }
    Ok(())
}
