//! Fits the text of `top` on a screen of any size.

use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::Layout;
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::{Paragraph, Wrap};
use twinpath_daemon::activity::Activity;

use super::text;

/// The most lines of the placement's reason.
const REASON_LINES: u16 = 4;
/// A section takes a blank line, its titles and a row at least.
const LEAST_LINES: usize = 3;

pub fn activity(frame: &mut Frame, activity: &Activity) {
    let (area, placement) = (frame.area(), text::placement(activity));
    // Wrapping at words leaves the ends of lines unused.
    let needed = match (placement.chars().count(), usize::from(area.width)) {
        (length, width) if length <= width => 1,
        (length, width) => length.div_ceil(width.saturating_sub(8).max(1)),
    };
    let most = (area.height / 6).clamp(1, REASON_LINES);
    let reason = Length(needed.min(most.into()) as u16);
    let [title, reason, rest] = Layout::vertical([Length(1), reason, Fill(1)]).areas(area);

    let heading = [text::title(activity).bold(), "   q quits".dim()];
    frame.render_widget(Line::from_iter(heading), title);
    frame.render_widget(Paragraph::new(placement).wrap(Wrap { trim: true }), reason);
    let sections = text::sections(activity);
    let lines = fit(&sections, rest.width.into(), rest.height.into());
    frame.render_widget(Paragraph::new(lines), rest);
}

/// In place of figures that would be stale.
pub fn trouble(frame: &mut Frame, why: &str) {
    let why = text::harmless(why.lines().next().unwrap_or_default());
    let lines = vec![Line::from(why).red(), Line::from("waiting for it; q quits")];
    frame.render_widget(
        Paragraph::new(lines).wrap(Wrap { trim: true }),
        frame.area(),
    );
}

/// Shows as many sections as there is room for, and deals out the other lines in turn.
fn fit(sections: &[String], width: usize, height: usize) -> Vec<Line<'_>> {
    let sections = sections.iter().take(height / LEAST_LINES);
    let sections: Vec<Vec<_>> = sections.map(|it| it.lines().collect()).collect();
    let mut shown = vec![LEAST_LINES - 1; sections.len()];
    let mut spare = height - sections.len() * LEAST_LINES;
    for _ in 0..height {
        for (shown, lines) in shown.iter_mut().zip(&sections) {
            if spare > 0 && *shown < lines.len() {
                (*shown, spare) = (*shown + 1, spare - 1);
            }
        }
    }
    let mut all = Vec::new();
    for (lines, shown) in sections.into_iter().zip(shown) {
        let titles = match lines.len() - shown {
            0 => lines[0].into(),
            more => format!("{}  ({more} more)", lines[0]),
        };
        all.extend([
            Line::default(),
            format!("{titles:width$}").reversed().into(),
        ]);
        all.extend(lines[1..shown].iter().map(|line| cut(line, width)));
    }
    all
}

/// Marks a row that is too long, so that half a number does not pass for a whole one.
fn cut(row: &str, width: usize) -> Line<'_> {
    let cells = |text| Line::raw(text).width();
    if cells(row) <= width {
        return row.into();
    }
    let starts = row.char_indices().map(|(end, _)| &row[..end]);
    let start = starts.take_while(|start| cells(*start) < width).last();
    format!("{}>", start.unwrap_or_default()).into()
}

#[cfg(test)]
mod tests {
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;
    use serde_json::json;

    use super::*;

    /// With control characters wherever there is text.
    fn hostile() -> Activity {
        twinpath_core::kind::register(crate::BUILT_IN.into());
        let text = "\x1b[2J\u{9b}\r\n\t漢";
        let rates = json!({"packets_per_second": 1234567, "dropped_per_second": 0.01,
            "passed_per_second": 0, "forwarded_per_second": 1, "via_linux_per_second": 0});
        let engines = json!({"kernel": rates, "user": rates});
        let rule = json!({"function": text, "number": 1, "rule": text, "origin": text,
            "packets_per_second": 5});
        let activity = json!({
            "name": text, "uptime_seconds": 1, "seconds": 1, "engines": engines,
            "placement": text, "active": text, "reason": text,
            "interfaces": [{"name": text, "up": false, "engines": engines,
                "placement": text, "active": text, "reason": text}],
            "drops_per_second": {text: 1}, "lost_per_second": {text: 2},
            "tables": [{"function": text, "table": text, "entries": 1, "max_entries": 2}],
            "rules": vec![rule; 30],
            "backends": [{"function": text, "service": "192.0.2.1:1", "protocol": text,
                "address": "192.0.2.2:1", "sessions": 1, "draining": false, "drained": false,
                "health": "down",
                "last_failure": text, "sessions_per_second": 1}],
        });
        serde_json::from_value(activity).unwrap()
    }

    fn screen(width: u16, height: u16) -> String {
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        let frame = terminal.draw(|frame| activity(frame, &hostile())).unwrap();
        frame.buffer.content.iter().map(|it| it.symbol()).collect()
    }

    #[test]
    fn no_size_fails_and_no_control_character_gets_through() {
        for width in [0, 1, 8, 9, 40, 300] {
            for height in 0..30 {
                assert!(!screen(width, height).contains(char::is_control));
            }
        }
    }

    #[test]
    fn a_number_that_is_cut_off_says_so() {
        assert!(screen(14, 8).contains("kernel  1,234>"));
    }

    #[test]
    fn a_long_section_leaves_room_for_the_others() {
        let screen = screen(100, 24);
        for part in [
            "1,234,567",
            "(no link)",
            "50%",
            "more)",
            "192.0.2.2:1",
            r"\u{1b}[2J",
        ] {
            assert!(screen.contains(part), "{part} is not in {screen}");
        }
    }
}
