//! Gives division by zero the meaning that it has in BPF: `x / 0` is 0, and `x % 0` is `x`.
//!
//! C leaves it undefined, so x86 traps, and the optimiser assumes in either build that it does not
//! happen. The guards therefore go into LLVM's text before any pass has seen it. One whose divisor
//! turns out to be a constant is optimised away.

use std::collections::BTreeSet;
use std::fmt::Write;

use super::{Mistake, mistake};

const OPERATIONS: [&str; 4] = ["udiv", "urem", "sdiv", "srem"];

/// `module` with its divisions guarded, or `None` if none needs that.
pub(super) fn guard(module: &str) -> Result<Option<String>, Mistake> {
    let (mut guarded, mut used) = (String::new(), BTreeSet::new());
    for line in module.lines() {
        match Division::parse(line).filter(Division::may_trap) {
            Some(it) if !it.kind.starts_with('i') => {
                let help = "divide their elements one by one";
                return Err(mistake("the function divides vectors", help));
            }
            Some(it) => {
                used.insert((it.operation, it.kind));
                guarded += &it.call();
            }
            None => guarded += line,
        }
        guarded.push('\n');
    }
    for (operation, kind) in &used {
        define(&mut guarded, operation, kind);
    }
    Ok((!used.is_empty()).then_some(guarded))
}

/// A line like `  %7 = udiv i64 %5, %6, !dbg !12`.
struct Division<'a> {
    result: &'a str,
    operation: &'a str,
    kind: &'a str,
    dividend: &'a str,
    divisor: &'a str,
    metadata: &'a str,
}

impl<'a> Division<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let (result, rest) = line.strip_prefix("  %")?.split_once(" = ")?;
        let (operation, rest) = rest.split_once(' ')?;
        OPERATIONS.contains(&operation).then_some(())?;
        let (kind, rest) = rest.trim_start_matches("exact ").split_once(' ')?;
        let (dividend, rest) = operand(rest);
        let (divisor, metadata) = operand(rest.strip_prefix(", ")?);
        Some(Self {
            result,
            operation,
            kind,
            dividend,
            divisor,
            metadata,
        })
    }

    fn may_trap(&self) -> bool {
        !self.divisor.parse::<u128>().is_ok_and(|it| it > 0)
    }

    fn call(&self) -> String {
        let Self {
            result,
            operation,
            kind,
            dividend: x,
            divisor: y,
            metadata,
        } = self;
        format!(
            "  %{result} = call {kind} @tp.{operation}.{kind}({kind} {x}, {kind} {y}){metadata}"
        )
    }
}

/// Splits at the first comma that is not within a constant expression.
fn operand(text: &str) -> (&str, &str) {
    let mut depth = 0;
    let end = text.find(|letter| {
        depth += i32::from(letter == '(') - i32::from(letter == ')');
        letter == ',' && depth == 0
    });
    text.split_at(end.unwrap_or(text.len()))
}

/// C divides small unsigned types as `int`. Of true signed numbers, the least by -1 traps too.
fn define(module: &mut String, operation: &str, kind: &str) {
    let (by_zero, by_minus_one) = match operation.ends_with("div") {
        true => ("0", "%negated"),
        false => ("%x", "0"),
    };
    let signed = operation.starts_with('s');
    let _ = write!(
        module,
        "define internal {kind} @tp.{operation}.{kind}({kind} %x, {kind} %y) alwaysinline nounwind {{
          %is_zero = icmp eq {kind} %y, 0
          br i1 %is_zero, label %zero, label %other
        zero:
          ret {kind} {by_zero}
        other:
          %all_ones = icmp eq {kind} %y, -1
          %is_minus_one = and i1 %all_ones, {signed}
          br i1 %is_minus_one, label %minus_one, label %usual
        minus_one:
          %negated = sub {kind} 0, %x
          ret {kind} {by_minus_one}
        usual:
          %result = {operation} {kind} %x, %y
          ret {kind} %result
        }}\n"
    );
}

#[cfg(test)]
mod tests {
    use super::guard;

    #[test]
    fn only_what_may_trap_is_guarded() {
        let harmless = "  %2 = urem i32 %1, 16\n  %3 = sdiv exact i64 %0, 8, !dbg !4\n\
            @text = constant [18 x i8] c\"x = udiv i32 1, %2\"";
        assert_eq!(guard(harmless).unwrap(), None);

        let address = "add (i64 ptrtoint (ptr @a to i64), i64 1)";
        let guarded = guard(&format!("  %2 = udiv i64 {address}, %1, !dbg !4"));
        let call = format!("  %2 = call i64 @tp.udiv.i64(i64 {address}, i64 %1), !dbg !4\n");
        assert!(guarded.unwrap().unwrap().starts_with(&call));
        assert!(guard("  %2 = udiv <2 x i32> %0, %1").is_err());
    }
}
