use std::{
    fs,
    io::{BufRead, BufReader},
    os::unix::process::CommandExt,
    process::{Command, Stdio},
};

use crate::support::{Desk, eventually};

/// The processes whose command line names the desk, as that of each of a demo's sidecars does.
fn sidecars(desk: &Desk) -> usize {
    let processes = Command::new("ps").args(["-A", "-ww", "-o", "args"]).output().unwrap().stdout;
    String::from_utf8_lossy(&processes).matches(desk.path().to_str().unwrap()).count()
}

#[test]
fn the_demo_refuses_only_when_enforcing_and_leaves_nothing_behind() {
    let desk = Desk::with(&[]);
    let shown = desk.run("demo --step 2 --limit 10").says(0, &["3/3"]).stdout;
    // Offered, admitted, refused and, in a dry run, would refuse.
    let rows = |name: &str| -> Vec<Vec<u32>> {
        let rows = shown.lines().filter(|line| line.starts_with(&format!("  {name}  ")));
        rows.map(|row| row.split(' ').filter_map(|cell| cell.parse().ok()).collect()).collect()
    };
    let [dry_run, spread, one_pod] = &rows("total")[..] else { panic!("{shown}") };
    assert!(dry_run[1] == dry_run[0] && dry_run[2] == 0 && dry_run[3] > 0, "{shown}");
    assert!([spread, one_pod].iter().all(|total| total[1] > 0 && total[2] > 0), "{shown}");
    assert!(rows("pod-3")[1][0] > 0 && rows("pod-1")[2][0] > 10 * rows("pod-3")[2][0], "{shown}");
    assert!(shown.lines().all(|line| line.chars().count() <= 80), "{shown}");
    assert_eq!((sidecars(&desk), fs::read_dir(desk.path()).unwrap().count()), (0, 0));
}

#[test]
fn no_sidecar_outlives_a_demo_that_is_interrupted_or_killed() {
    for (signal, code) in [("INT", Some(130)), ("KILL", None)] {
        let desk = Desk::with(&[]);
        let mut command = desk.command("demo --limit 10 --step 60");
        let mut demo = command.process_group(0).stdout(Stdio::piped()).spawn().unwrap();
        let mut shown = BufReader::new(demo.stdout.take().unwrap());
        shown.read_line(&mut String::new()).unwrap();
        let running = sidecars(&desk);
        // A terminal signals the whole process group.
        let kill = format!("kill -s {signal} -- -{}", demo.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
        assert_eq!((demo.wait().unwrap().code(), running), (code, 3));
        eventually("the sidecars to end", || (sidecars(&desk) == 0).then_some(()));
        assert!(code.is_none() || fs::read_dir(desk.path()).unwrap().count() == 0);
    }
}
