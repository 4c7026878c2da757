use std::process::Command;

use crate::support::{Desk, Outcome};

#[test]
fn the_links_answer_as_a_kubectl_plugin_and_its_completer() {
    let desk = Desk::with(&[]);
    for _ in 0..2 {
        desk.run("install-plugin .").says(0, &["kubectl-headgate"]);
    }
    let run = |link, args: &[&str]| Outcome::of(Command::new(desk.path().join(link)).args(args));
    run("kubectl-headgate", &["top", "--help"]).says(0, &["Usage: kubectl headgate top"]);
    for (words, offered) in [
        (&["de"][..], "demo\n:4\n"),
        (&["import", ""], "envoy\nhelp\n:4\n"),
        (&["top", "--all"], "--all-namespaces\n:4\n"),
        (&["check", "-o", "j"], "json\n:4\n"),
        (&["check", ""], ":0\n"),
    ] {
        assert_eq!(run("kubectl_complete-headgate", words).stdout, offered);
    }
}

#[test]
fn a_file_in_the_way_of_a_link_is_kept() {
    let desk = Desk::with(&[("kubectl-headgate", "mine")]);
    desk.run("install-plugin .").says(2, &["cannot make ./kubectl-headgate"]);
    assert_eq!(std::fs::read(desk.path().join("kubectl-headgate")).unwrap(), b"mine");
}

#[test]
fn bash_completes_a_flag_with_the_printed_script() {
    let desk = Desk::with(&[]);
    desk.write("script", desk.run("completion bash").stdout);
    let complete = "source ./script; COMP_WORDS=(headgate top --key-s) COMP_CWORD=2; \
        _headgate headgate --key-s top; echo \"${COMPREPLY[@]}\"";
    let offered = Outcome::of(Command::new("bash").args(["-c", complete]).current_dir(desk.path()));
    assert_eq!(offered.stdout, "--key-stdin\n");
}
