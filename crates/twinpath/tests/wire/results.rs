//! `bench report` and `bench compare` on made-up results, and what a run does with its own.

use std::path::Path;
use std::process::{Command, Stdio};
use std::{fs, io};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};
use twinpath_lab::require_root;

use crate::{BRIEFLY, alone, assert_refused, json, row};

const SAMPLE: &str = include_str!("../../../bench/src/results/version1.json");
/// As the first release printed it, with made-up figures.
const FUNCTIONS: &str = r#"{"cpu": "A made-up CPU", "kernel": "6.1.0",
  "rows": [{"workload": "firewall-exact", "entries": 1000, "flows": 1000, "traffic": "hits",
            "baseline_ns": 60.0, "kernel_ns": 30.0, "user_ns": 20.0}],
  "loading": {"rules": 10000, "seconds": 0.5, "bytes_per_rule": 43.0},
  "setup": {"sessions": 10000, "sessions_per_second": 30000.0,
            "table_bytes_per_session": 1100.0, "process_bytes_per_session": 900.0},
  "outside": [{"function": "limiter", "flows": 1000, "kernel_ns": 40.0, "user_ns": 25.0,
               "built_in_kernel_ns": null, "built_in_user_ns": null, "dropped_percent": 0.0}]}"#;

struct Folder(TempDir);

impl Folder {
    fn with(files: &[(&str, &str)]) -> Result<Self> {
        let folder = Self(tempdir()?);
        for (name, content) in files {
            fs::write(folder.0.path().join(name), content)?;
        }
        Ok(folder)
    }

    fn bench(&self, args: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_twinpath"));
        command.current_dir(&self.0).env("TMPDIR", self.0.path());
        command.arg("bench").args(args.split_whitespace());
        command
    }

    fn text(&self, args: &str) -> Result<String> {
        let output = self.bench(args).output()?;
        let said = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{args}: {said}");
        Ok(String::from_utf8(output.stdout)?)
    }

    fn read(&self, name: impl AsRef<Path>) -> Result<String> {
        Ok(fs::read_to_string(self.0.path().join(name))?)
    }
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in\n{text}");
    }
}

/// A mode, and its rate in each repeat.
type Repeats<'a> = (&'a str, &'a [f64]);

/// The sample with these experiments, each with a rate for some modes. A negative repeat stands
/// for a rate that the generator limited. The last mode takes the least CPU time.
fn suite(experiments: &[(&str, &[Repeats])]) -> Result<String> {
    let mut results: Value = serde_json::from_str(SAMPLE)?;
    let sample = results["experiments"][0].take();
    let experiments = experiments.iter().map(|(name, modes)| {
        let rows = (0..).zip(*modes).map(|(at, (mode, rates))| {
            let notes = sample["rows"][usize::from(rates[0] > 0.0)]["notes"].clone();
            let rates: Vec<_> = rates.iter().map(|rate| rate.abs()).collect();
            let values =
                json!({"flat_out": rates, "flat_out.cpu": [900 - 100 * at, 910 - 100 * at]});
            json!({"contender": format!("twinpath {mode}"), "values": values, "notes": notes})
        });
        let rows: Vec<_> = rows.collect();
        json!({"name": name, "title": "", "metrics": sample["metrics"], "rows": rows})
    });
    results["experiments"] = experiments.collect();
    Ok(results.to_string())
}

#[test]
fn the_page_has_plots_tables_and_notes_and_needs_nothing_else() -> Result<()> {
    let folder = Folder::with(&[("a", SAMPLE), ("b", FUNCTIONS)])?;
    assert_eq!(
        folder.text("report a b a --html page --plots new/plots")?,
        ""
    );
    let page = folder.read("page")?;
    assert_has(
        &page,
        &[
            "A made-up CPU",
            "2026-12-25 18:00 UTC",
            "&gt;3.00</td>",
            "±17%</span>1.58×",
            "absent: skipped: it is not installed",
            "hollow: the generator was the limit",
            "<h2>cost-firewall</h2>",
            "3.00×",
        ],
    );
    let last = page.rsplit("<h2>").next().unwrap();
    assert_has(
        last,
        &[
            "The placement that suits",
            "not measured",
            "&quot;auto&quot;",
        ],
    );
    assert!(!page.contains("<script") && !page.contains("src="));
    assert_eq!(
        page.matches("href=").count(),
        page.matches("href=\"#").count()
    );
    for name in ["sample", "sample-2", "cost-firewall", "cost-upf-setup"] {
        assert!(
            folder
                .read(format!("new/plots/{name}.svg"))?
                .starts_with("<svg")
        );
    }
    Ok(())
}

#[test]
fn a_sweep_is_drawn_as_lines_of_the_chosen_metric() -> Result<()> {
    let sweep = SAMPLE.replacen("1000.0", "0", 1);
    let folder = Folder::with(&[("bars", SAMPLE), ("lines", &sweep)])?;
    folder.text("report bars lines --plots . --metric flat_out.cpu")?;
    let (bars, lines) = (folder.read("sample.svg")?, folder.read("sample-2.svg")?);
    assert_has(
        &bars,
        &["flat_out.cpu (ns/packet), at 1,000 rules", "<rect"],
    );
    assert_has(
        &lines,
        &["lower is better", "\n1k\n", "\nrules\n", "<circle"],
    );
    assert_refused(
        &mut folder.bench("report bars --plots . --metric speed"),
        "\"speed\"",
    );
    Ok(())
}

#[test]
fn text_in_a_file_stays_text() -> Result<()> {
    let mut odd = SAMPLE.to_owned();
    let texts = "A made-up CPU,6.1.0,veth,suite,sample,round figures,rules,peer,ours,flat_out,Mpps,\
                 native XDP,it is not installed";
    for text in texts.split(',') {
        let marked = format!(r#""../<x>&\u001b\u202e{text}""#);
        odd = odd.replace(&format!("\"{text}\""), &marked);
    }
    let folder = Folder::with(&[("odd", &odd), ("a", SAMPLE)])?;
    folder.text("report odd --html page --plots plots")?;
    for markup in [
        folder.read("page")?,
        folder.read("plots/____x____sample.svg")?,
    ] {
        assert_has(&markup, &[r"../&lt;x&gt;&amp;\u{1b}\u{202e}ours"]);
        assert!(!markup.contains("<x>") && !markup.contains(['\x1b', '\u{202e}']));
    }
    for args in ["report odd", "compare odd odd", "compare odd a"] {
        let text = folder.text(args)?;
        assert_has(&text, &[r"../<x>&\u{1b}\u{202e}sample"]);
        assert!(!text.contains(['\x1b', '\u{202e}']), "{text}");
    }
    Ok(())
}

#[test]
fn the_placement_follows_the_figures() -> Result<()> {
    let clear = suite(&[
        // Open sockets are ahead, but not clearly.
        (
            "drop",
            &[
                ("xdp", &[9.0, 10.0]),
                ("xdp-sk", &[9.5, 11.0]),
                ("af-xdp", &[5.0, 6.0]),
            ],
        ),
        (
            "macswap",
            &[("xdp", &[5.0, 6.0]), ("af-xdp-sysc", &[7.0, 8.0])],
        ),
        (
            "local",
            &[("af-xdp-poll", &[-2.1, 2.2]), ("xdp", &[-2.0, 2.0])],
        ),
        ("flood", &[("xdp", &[5.0, 6.0]), ("hybrid", &[7.0, 8.0])]),
    ])?;
    let open = suite(&[
        ("drop", &[("xdp", &[9.0]), ("af-xdp", &[5.0])]),
        ("macswap", &[("xdp", &[5.0, 7.5]), ("af-xdp", &[7.0, 8.0])]),
        ("local", &[("xdp", &[1.0, 1.1]), ("xdp-sk", &[2.0, 2.1])]),
    ])?;
    let divided = suite(&[
        // One repeat is enough for such a lead.
        ("drop", &[("xdp", &[9.0]), ("af-xdp", &[4.0])]),
        ("firewall", &[("xdp", &[2.0, 3.0]), ("af-xdp", &[5.0, 6.0])]),
    ])?;
    let folder = Folder::with(&[("clear", &clear), ("open", &open), ("divided", &divided)])?;
    assert_has(
        &folder.text("report divided")?,
        &[
            "dropped traffic: it depends",
            "as in firewall:\n  [dataplane]\n  placement = \"user\"",
        ],
    );
    let text = folder.text("report clear")?;
    assert_has(
        &text,
        &[
            "local: xdp 805, af-xdp-poll 905 ns/packet",
            "For dropped and local traffic:\n  [dataplane]\n  placement = \"kernel\"\n\n",
            "For passing traffic:\n  [dataplane]\n  placement = \"user\"\n  wait = \"busy-poll\"\n",
            "mixed traffic: hybrid",
        ],
    );
    for advice in text.split("traffic:\n").skip(1) {
        let lines = advice.split("\n\n").next().unwrap();
        let file = folder.0.path().join("twinpath.toml");
        fs::write(&file, format!("{lines}\n[[interface]]\nname = 'in0'\n"))?;
        twinpath_core::kind::register(twinpath::BUILT_IN.into());
        twinpath_core::loading::load(&file)?;
    }
    assert_has(
        &folder.text("report open")?,
        &[
            "dropped traffic: open\n    drop: xdp 9.00, af-xdp 5.00 Mpps (flat_out); open, as one",
            "passing traffic: open",
            "within the spread",
            "local traffic: not measured",
            "--only flood,memcached-mixed",
            "placement = \"auto\"",
        ],
    );
    Ok(())
}

#[test]
fn a_comparison_judges_by_the_spread() -> Result<()> {
    let usual: &[f64] = &[4.0, 5.0, 6.0];
    let before = ["up", "down", "same", "once", "bound", "gone"].map(|mode| (mode, usual));
    let after: [(_, &[f64]); 5] = [
        ("up", &[9.0, 11.0]),
        ("down", &[2.0, 3.0]),
        ("same", &[5.5, 9.0]),
        ("once", &[9.0]),
        ("bound", &[-2.0, 3.0]),
    ];
    let b = suite(&[("drop", &after), ("new", &after)])?.replace("6.1.0", "6.12.0");
    let a = suite(&[("drop", &before)])?;
    let folder = Folder::with(&[("a", &a), ("b", &b), ("old", FUNCTIONS)])?;
    let compared = json(&mut folder.bench("compare a b --json"))?;
    let figures = compared["experiments"][0]["figures"].as_array().unwrap();
    let rates = figures.iter().filter(|it| it["metric"] == "flat_out");
    assert_eq!(
        rates
            .map(|it| json!([it["ratio"], it["verdict"]]))
            .collect::<Value>(),
        json!([
            [2.0, "better"],
            [0.5, "worse"],
            [1.45, "within_spread"],
            [1.8, "one_repeat"],
            [0.5, "generator_limited"]
        ])
    );
    let kernels = json!([{"what": "kernel", "a": "6.1.0", "b": "6.12.0"}]);
    assert_eq!(compared["differences"], kernels);
    assert_has(
        &folder.text("compare a b")?,
        &[
            "0.50  WORSE",
            "B: 6.12.0",
            "Only in A\n  drop: twinpath gone\n\nOnly in B\n  new\n",
        ],
    );
    assert_has(
        &folder.text("compare old old")?,
        &["1,000  kernel", "30.0  30.0"],
    );
    assert_has(&folder.text("compare old a")?, &["no figure in common"]);
    Ok(())
}

#[test]
fn files_load_as_they_are_saved_or_are_refused_with_the_cause() -> Result<()> {
    let folder = Folder::with(&[("a", SAMPLE)])?;
    let (plain, file) = (folder.text("report a")?, folder.0.path().join("b"));
    let windows = format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n"));
    let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [utf16, windows.into_bytes()] {
        fs::write(&file, bytes)?;
        assert_eq!(folder.text("report b")?, plain);
    }
    for (text, cause) in [
        ("", "it is empty"),
        ("rxdrop 1.2", "not JSON"),
        ("{\"rows\": []}", "is not from"),
        (&SAMPLE[..400], "cut off at line 13"),
        (
            &SAMPLE.replace("\"version\": 1", "\"version\": 2"),
            "version 2",
        ),
        (&SAMPLE.replace("3.5", "\"fast\""), "line 28"),
        (&SAMPLE.replace("3.5", "1e308"), "ours has a figure beyond"),
        (&SAMPLE.replace("absent", "ours"), "ours has two rows"),
    ] {
        fs::write(&file, text)?;
        assert_refused(&mut folder.bench("compare a b"), cause);
    }
    fs::File::create(&file)?.set_len(1 << 30)?;
    assert_refused(&mut folder.bench("report b"), "larger than 16 MiB");
    assert_refused(&mut folder.bench("report none"), "results from none");
    Ok(())
}

#[test]
fn an_output_that_will_not_do_is_refused_before_the_run() -> Result<()> {
    let folder = Folder::with(&[("a", SAMPLE)])?;
    for (args, cause) in [
        ("suite --html none/page", "cannot write none/page"),
        ("suite -o new/", "it names a folder"),
        ("io --html .", "it is not a file"),
        ("io -o same --html ./same", "the same file"),
        ("io --html a", "it holds results"),
        ("report a --html a", "it holds results"),
        ("report a --plots a", "cannot make the folder a"),
    ] {
        assert_refused(&mut folder.bench(args), cause);
    }
    assert_eq!(folder.read("a")?, SAMPLE);
    assert_eq!(fs::read_dir(&folder.0)?.count(), 1);
    Ok(())
}

#[test]
fn the_suite_gives_function_cost_a_page_and_its_progress() -> Result<()> {
    require_root!();
    let (_alone, folder) = (alone(), Folder::with(&[])?);
    let only = "--only cost-firewall,cost-block-list,cost-upf-uplink --entries 50 --repeats 2";
    let args = format!("suite {only} --seconds 0.05 -o a --html page");
    let output = folder.bench(&args).output()?;
    let [text, said] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(output.status.success(), "{text}{said}");
    assert_has(&said, &["0%, about ", " s left: cost-firewall at 50\n"]);
    assert!(text.ends_with("placement = \"auto\"\n"), "{text}");
    let results: Value = serde_json::from_str(&folder.read("a")?)?;
    for (experiment, contender, metric) in [
        ("cost-firewall", "BPF hash map", "hits"),
        ("cost-firewall", "kernel", "misses"),
        ("cost-block-list", "user", "hits_prefixes"),
        ("cost-upf-uplink", "user", "hits"),
    ] {
        let repeats = &row(&results, experiment, contender)["values"][metric];
        assert_eq!(repeats.as_array().map(Vec::len), Some(2), "{results}");
    }
    assert_has(&folder.read("page")?, &["<h2>cost-block-list</h2>", "<svg"]);
    Ok(())
}

#[test]
fn results_outlive_the_folder_that_they_were_meant_for() -> Result<()> {
    require_root!();
    let (_alone, folder) = (alone(), Folder::with(&[])?);
    let gone = folder.0.path().join("gone");
    fs::create_dir(&gone)?;
    // The run cannot print its heading, and so go on, until this full pipe is read.
    let (tables, full) = nix::unistd::pipe2(nix::fcntl::OFlag::O_CLOEXEC)?;
    let room = nix::fcntl::fcntl(&full, nix::fcntl::FcntlArg::F_GETPIPE_SZ)?;
    nix::unistd::write(&full, &vec![b'\n'; room as usize])?;
    let brief = BRIEFLY.replace("--json", "--entries 50");
    let mut command = folder.bench(&format!("suite --only cost-nat {brief} -o gone/a"));
    let child = command.stdout(full).stderr(Stdio::piped()).spawn()?;
    drop(command);
    let waits_in = format!("/proc/{}/syscall", child.id());
    let printing = format!("{} 0x1 ", nix::libc::SYS_write);
    while !fs::read_to_string(&waits_in)?.starts_with(&printing) {
        ensure!(
            fs::read_to_string(format!("/proc/{}/status", child.id()))?.contains("VmSize"),
            "it has ended"
        );
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    fs::remove_dir(&gone)?;
    io::read_to_string(fs::File::from(tables))?;
    let output = child.wait_with_output()?;
    let said = String::from_utf8(output.stderr)?;
    assert_eq!(output.status.code(), Some(1), "{said}");
    assert_has(&said, &["cannot write", "the results are in "]);
    let kept = said.split_whitespace().last().unwrap();
    assert_has(&folder.text(&format!("report {kept}"))?, &["cost-nat: "]);
    Ok(())
}
