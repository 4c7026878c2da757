//! `headgate usage`, against a kubectl that gives a prepared answer. The cluster tests have the real one.

use std::fs;

use headgate_crds::Unit;
use headgate_ledger::query::{Answer, Line, Period, Query, ticket_name};
use serde_json::{Value, json};

use crate::support::Desk;

const KUBECTL: &str = r#"echo "$*" >>arguments
case $* in
*--raw=/proxy/usage*) cat >query.json && cat answer ;;
*) for file; do :; done; cat "$file" >ticket.json
   echo '{"metadata": {"namespace": "shop"}, "spec": {"operator": "/proxy"}}' ;;
esac
"#;

fn line(name: &str) -> Answer {
    Answer::Line(Box::new(Line {
        limit: "monthly".into(),
        unit: Unit::Cost,
        // January 2027 in Singapore.
        start: 1_798_732_800,
        end: 1_801_411_200,
        offset: 8 * 3600,
        name: name.into(),
        fingerprint: "00ff00ff00ff00ff".into(),
        model: "small".into(),
        used: 12_500_000_001,
        amount: 100_000_000_000,
        requests: 7,
        tokens: [1, 2, 3, 4],
        spend: 12_500_000_001,
    }))
}

fn desk(answer: impl IntoIterator<Item = Answer>) -> Desk {
    let lines = answer.into_iter().map(|answer| serde_json::to_string(&answer).unwrap() + "\n");
    Desk::with(&[("answer", &lines.collect::<String>())]).with_kubectl(KUBECTL)
}

#[test]
fn each_format_has_exact_amounts_and_local_periods() {
    let desk = desk([line("acme"), Answer::End]);
    let table = desk.run("usage llm --by model").says(0, &["MODEL", "SPEND"]).stdout;
    let cells: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().collect();
    assert_eq!(
        cells.join(" "),
        "monthly Cost 2027-01-01 acme 00ff00ff00ff00ff small 12.500000001 100 7 1 2 3 4 12.500000001"
    );
    let csv = desk.run("usage llm -o csv").says(0, &[]).stdout;
    assert_eq!(
        csv.lines().nth(1).unwrap(),
        r#""monthly","Cost",2027-01-01T00:00:00+08:00,2027-02-01T00:00:00+08:00,"acme","00ff00ff00ff00ff",12.500000001,100,7,1,2,3,4,12.500000001"#
    );
    let rows: Value = serde_json::from_str(&desk.run("usage llm -o json").stdout).unwrap();
    assert_eq!(json!([rows[0]["key"], rows[0]["spend"]]), json!(["acme", 12.500000001]));
}

#[test]
fn names_stay_text_in_a_spreadsheet_and_on_a_terminal() {
    let names = ["=1+1", " @SUM(A1)", "007", "1e9", "a\",\"b", "\u{1b}[2J", "plain"];
    let desk = desk(names.map(line).into_iter().chain([Answer::End]));
    let cells = ["'=1+1", "' @SUM(A1)", "'007", "'1e9", "a\"\",\"\"b", "\\u{1b}[2J", "plain"];
    let cells = cells.map(|cell| format!(",\"{cell}\","));
    desk.run("usage llm -o csv").says(0, &cells.each_ref().map(String::as_str));
    desk.run("usage llm").says(0, &["\\u{1b}[2J"]);
    let json = desk.run("usage llm -o json").says(0, &[]).stdout;
    let rows: Vec<Value> = serde_json::from_str(&json).unwrap();
    assert!(rows.iter().map(|row| &row["key"]).eq(names.iter()));
}

#[test]
fn a_secret_key_and_the_token_go_only_in_the_body() {
    let desk = desk([Answer::End]);
    desk.write("key", "sk-secret\r\n");
    desk.run("usage llm --period 2027-01 --key-stdin -o json < key")
        .says(0, &["[]", "no such usage"]);
    let read = |file| fs::read_to_string(desk.path().join(file)).unwrap();
    let query: Query = serde_json::from_str(&read("query.json")).unwrap();
    assert_eq!((&*query.namespace, &query.key[..]), ("shop", &["sk-secret".to_owned()][..]));
    assert_eq!(query.period, Period::Between(1_798_761_600, 1_801_440_000));
    let public = read("arguments") + &read("ticket.json");
    assert!(public.contains(&ticket_name(&query.token)));
    assert!(!public.contains("sk-secret") && !public.contains(&query.token));
}

#[test]
fn an_answer_that_is_cut_short_or_refused_is_an_error() {
    desk([line("acme")]).run("usage llm -o csv").says(2, &["cut short"]);
    desk([Answer::Error("no policy".into())]).run("usage llm").says(2, &["no policy"]);
    desk([]).run("usage llm --period january").says(2, &["2027-01"]);
}

#[test]
fn a_table_goes_on_past_the_rows_that_gave_its_widths() {
    let desk = desk((0..2500).map(|key| line(&format!("key-{key}"))).chain([Answer::End]));
    assert_eq!(desk.run("usage llm").says(0, &["key-2499"]).stdout.lines().count(), 2501);
}
