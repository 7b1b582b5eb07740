//! What an author is told about the usual mistakes.

use twinpath_lab::{require_program, require_root, skip};

use crate::fixture::Result;
use crate::folder::{Ended, Folder};

/// `declarations` are line 2, and `body` begins at line 4.
fn build(declarations: &str, body: &str) -> Ended {
    let folder = Folder::new("");
    folder.write(
        "f.c",
        format!(
            "#include <twinpath/shared.h>\n{declarations}\n\
         tp_inline enum tp_verdict act(struct tp_ctx *ctx) {{\n{body}\nreturn TP_NEXT; }}\n\
         TP_FUNCTION(.act = act);\n"
        ),
    );
    let ended = folder.run("build");
    assert_eq!(folder.path("f.tpf").exists(), ended.status == 0);
    println!("{}", ended.errors);
    ended
}

#[test]
fn the_verifier_s_refusal_names_the_line_and_the_cause() -> Result<()> {
    require_root!();
    require_program!("clang");
    const ARRAY: &str = "struct row { u64 cell[4]; }; TP_SHARED_ARRAY(rows, struct row, 4);";
    const ROW: &str = "struct row *row = rows_at(ctx, tp_length(ctx));";
    const BYTE: &str = "u8 *byte = tp_data(ctx, 20, 1); if (!byte) return TP_DROP;";
    let checked_row = &*format!("{ROW} if (!row) return TP_DROP;");
    for (declarations, before, faulty, cause) in [
        (ARRAY, ROW, "row->cell[0] = 1;", "a lookup can give NULL"),
        (
            ARRAY,
            ROW,
            "tp_add(&row->cell[0], 1);",
            "a lookup can give NULL",
        ),
        (
            ARRAY,
            checked_row,
            "row->cell[tp_flow(ctx)->protocol] = 1;",
            "out of bounds",
        ),
        ("", BYTE, "byte[30] = 1;", "the frame may be shorter"),
        (
            "",
            "struct tp_eth *eth = tp_data(ctx, 0, 14);",
            "eth->type_be = 1;",
            "NULL",
        ),
        (
            "",
            &format!("{BYTE} tp_move_head(ctx, -4);"),
            "*byte = 1;",
            "from before tp_move_head()",
        ),
        (
            "TP_SETTINGS(u64);",
            "",
            "*(u64 *)tp_settings(ctx) = 1;",
            "cannot be written",
        ),
    ] {
        let ended = build(declarations, &format!("{before}\n{faulty}"));
        ended.failed_with(1, &["verifier refused `f`", "f.c:5\n", faulty, cause]);
    }
    Ok(())
}

#[test]
fn so_does_its_refusal_of_a_loop() -> Result<()> {
    require_root!();
    require_program!("clang");
    let faulty = "while (tp_load(&tp_flow(ctx)->word));";
    let ended = build("", faulty);
    if ended.status == 0 {
        skip!("this kernel's verifier takes loops that have no bound");
    }
    ended.failed_with(1, &["f.c:4\n", faulty, "a loop has no bound"]);
    Ok(())
}

#[test]
fn what_cannot_work_in_both_engines_does_not_build() -> Result<()> {
    require_program!("clang");
    for (declarations, body, said) in [
        ("", "return nonsense;", "f.c:4:8: error"),
        ("#include <stdio.h>", "", "there is no C library"),
        ("int puts(const char *);", "puts(\"hello\");", "puts"),
        (
            "static u64 seen;",
            "if (++seen > 9) return TP_DROP;",
            "each engine would have its own",
        ),
        ("", "memcmp(ctx, ctx, 1);", "__builtin_memcmp work"),
        ("", "return tp_length(ctx) / 0;", "division by zero"),
        (
            "TP_SETTINGS(u32);",
            "",
            "pad the settings to a multiple of 8",
        ),
        (
            "#undef TP_FUNCTION\n#define TP_FUNCTION(x)",
            "",
            "f.c has no TP_FUNCTION\nhelp",
        ),
        (
            "",
            "if (tp_data(ctx, 0, tp_flow(ctx)->protocol)) return TP_DROP;",
            "f.c:4:5: error: call to",
        ),
        (
            "TP_COUNTERS([256] = TP_COUNTS(\"a\"));",
            "",
            "exceeds array bounds",
        ),
        ("TP_ARRAY(raw, u64);", "", "nothing says how large `raw` is"),
        (
            "struct k { u32 a; u8 b; }; TP_SHARED_TABLE(t, struct k, u64, 9);",
            "",
            "u8 unused[3]",
        ),
        (
            "struct v { u64 a[17]; }; TP_SHARED_TABLE(t, u32, struct v, 9);",
            "",
            "128 bytes at most",
        ),
        (
            "struct s { u32 list[2]; }; TP_SETTINGS(struct s);",
            "",
            "the setting `list`",
        ),
        (
            "struct s { u64 path; }; TP_SETTINGS(struct s);",
            "",
            "`path` cannot be a setting",
        ),
        (
            "#undef TP_FUNCTION\n\
          #define TP_FUNCTION(x) static const struct tp_steps tp_steps = { x, .outbound = act }",
            "",
            "only built-in functions",
        ),
    ] {
        build(declarations, body).failed_with(1, &[said, "help"]);
    }
    Ok(())
}
