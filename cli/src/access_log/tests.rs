use std::io::{BufRead, Cursor};

use http::{HeaderName, request::Parts};

use super::*;

/// 2027-01-02T10:00:05Z.
const MOMENT: u64 = 1_798_884_005_000_000_000;

fn fields(mappings: &[&str]) -> Fields {
    let mappings: Vec<_> = mappings.iter().map(|text| parse_mapping(text).unwrap()).collect();
    let mut fields = Fields::new(&mappings);
    fields.header(&HeaderName::from_static("x-api-key"));
    fields.header(&HeaderName::from_static("host"));
    fields
}

/// `TIME CLIENT METHOD URL STATUS KEY`, with the time in milliseconds after `MOMENT`.
fn describe(Entry { time, client, status, .. }: &Entry, head: &Parts) -> String {
    let Parts { method, uri, headers, .. } = head;
    let key =
        headers.get("x-api-key").map_or("-".into(), |it| String::from_utf8_lossy(it.as_bytes()));
    let millis = time.wrapping_sub(MOMENT) as i64 / 1_000_000;
    format!("{millis} {client} {method} {uri} {status} {key}")
}

fn read(line: &str, mappings: &[&str]) -> Result<String, Reason> {
    let fields = fields(mappings);
    let mut parser = Parser::new(&fields);
    Ok(describe(&parser.parse(line, &mut Values::new(&fields))?, &parser.head))
}

/// As `read`, followed by the host and the duration.
fn read_in_full(line: &str, mappings: &[&str]) -> String {
    let fields = fields(mappings);
    let mut parser = Parser::new(&fields);
    let entry = parser.parse(line, &mut Values::new(&fields)).expect(line);
    let host = parser.head.headers.get("host").map_or("-", |host| host.to_str().unwrap());
    format!("{} {host} {}ms", describe(&entry, &parser.head), entry.millis)
}

/// Each record of a file, after its line's number.
fn read_file(file: impl Into<Vec<u8>>) -> std::io::Result<Vec<(usize, Result<String, Reason>)>> {
    let fields = fields(&[]);
    let Records { lines, columns } = Records::new(Cursor::new(file.into()), &fields)?;
    let (mut parser, mut records) = (Parser::new(&fields), Vec::new());
    for (line, number) in lines.split(b'\n').zip(1..) {
        let line = String::from_utf8_lossy(&line?).into_owned();
        let mut values = Values::new(&fields);
        let entry = match &columns {
            _ if line.is_empty() => continue,
            Some(columns) => parser.parse_row(&line, columns, &mut values),
            None => parser.parse(line.trim(), &mut values),
        };
        records.push((number, entry.map(|entry| describe(&entry, &parser.head))));
    }
    Ok(records)
}

#[test]
fn the_json_of_common_proxies_gives_the_same_request() {
    for line in [
        r#"{"time":"2027-01-02T10:00:05.25Z","method":"POST","path":"/a?b=1","ip":"10.0.0.1","status":401,"headers":{"X-Api-Key":"k","Date":"x"}}"#,
        r#"{"time_local":"02/Jan/2027:10:00:05 +0000","msec":"1798884005.750","request_time":"0.500","request":"POST /a?b=1 HTTP/1.1","remote_addr":"10.0.0.1","status":"401","http_x_api_key":"k"}"#,
        r#"{"@timestamp":1798884005250,"request_method":"POST","uri":"\/a","args":"b=1","remote_addr":"10.0.0.1","status":401,"x-api-key":"k"}"#,
        r#"{"start_time":"2027-01-02T11:00:05.250+01:00","method":"POST","path":"/a?b=1","downstream_remote_address":"10.0.0.1:4000","response_code":401,"authority":null,"x_api_key":"k"}"#,
        r#"{"ts":1.79888400525e9,"request":{"remote_ip":"10.0.0.1","method":"POST","uri":"/a?b=1","headers":{"X-Api-Key":["k"]}},"status":401,"resp_headers":{"X-Api-Key":["other"]}}"#,
        r#"{"StartUTC":"2027-01-02 10:00:05.25","RequestMethod":"POST","RequestPath":"/a?b=1","ClientHost":"10.0.0.1","DownstreamStatus":401,"request_X-Api-Key":"k"}"#,
    ] {
        assert_eq!(read(line, &[]).as_deref(), Ok("250 10.0.0.1 POST /a?b=1 401 k"), "{line}");
    }
}

#[test]
fn combined_lines_may_be_cut_short_extended_or_escaped() {
    let start =
        r#"2001:db8::1 - ann lee [02/Jan/2027:03:00:05 -0700] "GET /caf\xC3\xA9 HTTP/2.0" 200"#;
    for (end, mapping, key) in [
        (" 5", "x-api-key=extra1", "-"),
        (r#" 5 "-" "curl""#, "x-api-key=$remote_user", "ann lee"),
        (r#" 5 "-" "say \"hi\" \x22""#, "x-api-key=http_user_agent", r#"say "hi" ""#),
        (r#" 5 "-" "curl" "10.1.1.1" rt=0.1 "k""#, "x-api-key=extra2", "k"),
    ] {
        let expected = format!("0 2001:db8::1 GET /café 200 {key}");
        assert_eq!(read(&format!("{start}{end}"), &[mapping]), Ok(expected));
    }
}

#[test]
fn a_named_field_wins_over_the_usual_ones() {
    let line = r#"{"time":"nonsense","at":1798884005000001,"client":"k","ip":"10.0.0.1"}"#;
    assert_eq!(read(line, &["time=at", "X-Api-Key=client"]).as_deref(), Ok("0 10.0.0.1 GET / 0 k"));
}

#[test]
fn an_unreadable_line_says_why() {
    let combined = |time, request| format!(r#"10.0.0.1 - - [{time}] "{request}" 400 0 "-" "-""#);
    for (line, reason) in [
        ("2027/01/02 10:00:05 [error] 7#7: oops".into(), "neither"),
        (combined("02/Jan/2027:10:00:05 +0000", "-"), "not valid HTTP"),
        (combined("02/Jan/2027:10:00:05 +0000", r"\x16\x03 \x01"), "not valid HTTP"),
        (combined("32/Jan/2027:10:00:05 +0000", "GET / HTTP/1.1"), "the time"),
        (combined("02/Jan/9999:10:00:05 +0000", "GET / HTTP/1.1"), "the time"),
        (r#"{"time":1798884005,"path":"/"#.into(), "cut short"),
        (r#"{"time":1,"path":"/"}{"time":2,"path":"/"}"#.into(), "not valid"),
        (
            combined("02/Jan/2027:10:00:05 +0000", "GET / HTTP/1.1") + "\r10.0.0.2",
            "carriage return",
        ),
        (r#"{"path":"/"}"#.into(), "--field time"),
        (r#"{"time":1798884005,"msg":"started"}"#.into(), "no request"),
        (
            r#"{"date":1798884005,"host":"node-1","status":"info","message":"started"}"#.into(),
            "no request",
        ),
        (r#"{"time":"01/02/2027 10:00:05","path":"/"}"#.into(), "the time"),
        (
            r#"[2027-01-02T10:00:05.250Z] "- - HTTP/1.1" 400 DPE 0 11 7 - "-" "-" "-" "-" "-""#
                .into(),
            "not valid HTTP",
        ),
        (HAPROXY.replace("POST /a?b=1 HTTP/1.1", "<BADREQ>"), "not valid HTTP"),
        (
            ALB.replace("POST https://shop:443/a?b=1 HTTP/1.1", "- https://shop:443- -"),
            "not valid HTTP",
        ),
        (
            "tls 2.0 2027-01-02T10:00:05 net/a/1 2 10.0.0.1:5 10.0.0.2:443 5 2 98 246".into(),
            "connections",
        ),
        (ISTIO.replace("inbound|8080|| 127.0.0.6", "outbound|80||db 10.0.0.1"), "out of the pod"),
    ] {
        assert!(read(&line, &[]).is_err_and(|found| found.to_string().contains(reason)), "{line}");
    }
}

const INGRESS_NGINX: &str = r#"10.0.0.1 - - [02/Jan/2027:10:00:07 +0000] "POST /a?b=1 HTTP/1.1" 401 0 "-" "say \x22hi\x22" 164 2.264 [shop-web-80] [] 10.1.0.5:80, 10.1.0.6:80 0, 0 1.000, 1.265 502, 401 84c7cabd"#;
const APACHE: &str = r#"shop:80 10.0.0.1 - - [02/Jan/2027:10:00:05 +0000] "POST /a?b=1 HTTP/1.1" 401 397 "-" "say \"hi\"""#;
const ENVOY: &str = r#"[2027-01-02T10:00:05.250Z] "POST /a?b=1 HTTP/1.1" 401 - 0 0 283 282 "198.51.100.7, 10.0.0.1" "say "hi"" "06bb94ee" "shop" "10.1.0.5:80""#;
const ISTIO: &str = r#"[2027-01-02T10:00:05.250Z] "POST /a?b=1 HTTP/1.1" 401 - via_upstream - "TLS error: 1 2" 0 0 283 - "198.51.100.7" "say "hi"" "06bb94ee" "shop" "10.1.0.5:8080" inbound|8080|| 127.0.0.6:42760 10.1.0.5:8080 10.0.0.1:33554 - default"#;
const HAPROXY: &str = r#"10.0.0.1:53338 [02/Jan/2027:10:00:05.250] web~ app/s1 0/0/0/280/283 401 124 - - ---- 5/1/4/4/0 0/0 {shop|say #22hi#22} {nginx} "POST /a?b=1 HTTP/1.1" 0/-/-/-/0 -/-/-"#;
const ALB: &str = r#"h2 2027-01-02T10:00:05.533000Z app/shop/50dc 10.0.0.1:2817 10.1.0.5:80 -1 -1 -1 401 - 34 366 "POST https://shop:443/a?b=1 HTTP/1.1" "say \x22hi\x22" ECDHE-RSA-AES128-GCM-SHA256 TLSv1.2 arn:aws:targets/73e2 "Root=1-5833" "shop" "-" 0 2027-01-02T10:00:05.250000Z "forward" "-" "-""#;
const CLASSIC: &str = r#"2027-01-02T10:00:05.250000Z shop 10.0.0.1:2817 10.1.0.5:80 0.001 0.280 0.002 401 401 0 29 "POST https://shop:443/a?b=1 HTTP/1.1" "say \"hi\"" - -"#;

#[test]
fn each_servers_default_text_gives_the_request_its_start_and_its_duration() {
    let agent = ["x-api-key=http_user_agent"];
    let absolute = r#"250 10.0.0.1 POST https://shop:443/a?b=1 401 say "hi" - 283ms"#;
    let with_host = r#"250 10.0.0.1 POST /a?b=1 401 say "hi" shop 283ms"#;
    let traefik = APACHE.replace("shop:80 ", "") + r#" 7 "web@docker" "http://10.1.0.5" 283ms"#;
    for (line, mappings, expected) in [
        (INGRESS_NGINX, &agent[..], r#"0 10.0.0.1 POST /a?b=1 401 say "hi" - 2264ms"#),
        (APACHE, &agent, r#"0 10.0.0.1 POST /a?b=1 401 say "hi" shop:80 0ms"#),
        (&traefik, &agent, r#"0 10.0.0.1 POST /a?b=1 401 say "hi" - 283ms"#),
        (ENVOY, &agent, with_host),
        (ISTIO, &agent, with_host),
        // A gateway's clusters are outbound too.
        (&ISTIO.replace("inbound|8080||", "outbound|80||shop"), &agent, with_host),
        (HAPROXY, &["host=capture1", "x-api-key=capture2"], with_host),
        (ALB, &agent, absolute),
        (
            &CLASSIC.replace("2027-01-02T10:00:05.250000Z", "https 2027-01-02T10:00:05.533Z"),
            &agent,
            absolute,
        ),
        (CLASSIC, &agent, absolute),
    ] {
        for prefix in [
            "",
            "[pod/web-1/proxy] ",
            "<134>Jan  4 17:51:42 haproxy[7]: ",
            "<134>1 2027-01-04T17:51:42.754346+00:00 - haproxy 7 - - ",
            "Jan  4 17:51:42 node-1 web[7]: ",
            "2027-01-04T17:51:42.754346+00:00 node-1 web[7]: ",
            "2027-01-04T17:51:42.754346000Z ",
            "2027-01-04T17:51:42.754346000Z stdout F ",
        ] {
            // A Classic Load Balancer's log is only ever delivered as files.
            if prefix.is_empty() || line != CLASSIC {
                assert_eq!(
                    read_in_full(&format!("{prefix}{line}"), mappings),
                    expected,
                    "{prefix}{line}"
                );
            }
        }
        let docker =
            serde_json::json!({"log": format!("{line}\n"), "time": "2030-01-01T00:00:00Z"});
        let exported = serde_json::json!({"host": "node-1", "@message": docker.to_string()});
        assert_eq!(read_in_full(&exported.to_string(), mappings), expected, "{exported}");
    }
}

#[test]
fn a_port_is_never_taken_for_part_of_an_ipv6_address() {
    for line in [HAPROXY, ALB, CLASSIC] {
        let line =
            line.replace("10.0.0.1:53338", "10.0.0.1:2817").replace("10.0.0.1", "2001:db8::1");
        assert!(read(&line, &[]).unwrap().starts_with("250 2001:db8::1 "), "{line}");
    }
}

#[test]
fn a_duration_takes_its_servers_unit_and_is_never_guessed() {
    for line in [
        r#"{":authority":"shop","downstream_remote_address":"10.0.0.1:5","duration":283,"method":"POST","response_code":401,"start_time":"2027-01-02T10:00:05.250Z","x-envoy-origin-path":"/a"}"#,
        r#"{"ts":1798884005.533,"request":{"remote_ip":"10.0.0.1","method":"POST","host":"shop","uri":"/a"},"duration":0.283,"status":401}"#,
        r#"{"ClientHost":"10.0.0.1","DownstreamStatus":401,"Duration":283000000,"RequestHost":"shop","RequestMethod":"POST","RequestPath":"/a","StartUTC":"2027-01-02T10:00:05.25Z"}"#,
        r#"{"_source":{"@timestamp":"2027-01-02T10:00:05.25Z","latency":"0.283s","source":{"ip":"10.0.0.1"},"url":{"path":"/a","domain":"shop"},"http":{"request":{"method":"POST"},"response":{"status_code":401}}}}"#,
    ] {
        assert_eq!(read_in_full(line, &[]), "250 10.0.0.1 POST /a 401 - shop 283ms", "{line}");
    }
    let fields = fields(&[]);
    let mut parser = Parser::new(&fields);
    parser.parse(r#"{"time":1,"path":"/","duration":283}"#, &mut Values::new(&fields)).unwrap();
    assert_eq!(parser.states[slot::MILLIS], State::NotUnderstood);
}

#[test]
fn a_dot_that_may_separate_thousands_is_not_taken_for_a_decimal_point() {
    for (table, expected) in [
        ("time;duration_ms\n1;1.500", None),
        ("time;path;latency\n1;/;12.250 ms", None),
        ("time;duration_ms\n1;1500", Some(1500)),
        ("time;duration_ms\n1;12.25", Some(12)),
        ("time;duration_ms\n1;0.750", Some(1)),
        ("time;request_time\n1;1.500", Some(1500)),
        ("time,duration_ms\n1,12.250", Some(12)),
    ] {
        let fields = fields(&[]);
        let Records { lines, columns } = Records::new(Cursor::new(table), &fields).unwrap();
        let row = lines.lines().map(Result::unwrap).find(|line| !line.is_empty()).unwrap();
        let mut parser = Parser::new(&fields);
        let entry = parser.parse_row(&row, &columns.unwrap(), &mut Values::new(&fields)).unwrap();
        let millis = (parser.states[slot::MILLIS] == State::Known).then_some(entry.millis);
        assert_eq!(millis, expected, "{table}");
    }
}

#[test]
fn placeholders_are_told_from_values() {
    for text in [
        "REDACTED",
        "Bearer [Filtered]",
        "<redacted:12>",
        "***",
        "sk-****",
        "eyJhbGci...",
        "Bearer xxxx",
        "1.23457E+15",
    ] {
        assert!(is_placeholder(text), "{text}");
    }
    for text in ["sk-****a1b2", "*/*", "x", "hidden-valley", "unredacted", "1e5", "Bearer abc", "é"]
    {
        assert!(!is_placeholder(text), "{text}");
    }
}

#[test]
fn times_are_read_as_log_tools_write_them() {
    for time in [
        "2027-01-02 10:00:05.250",
        "2027-01-02 10:00:05.250000 UTC",
        "2027-01-02 11:00:05.25 +0100",
        "2027-01-02T10:00:05.250+0000",
        "2027/01/02 10:00:05.250",
        "Jan 2, 2027 @ 10:00:05.250",
        "1798884005250000000",
    ] {
        let line = format!(r#"{{"time":"{time}","path":"/"}}"#);
        assert_eq!(read(&line, &[]).as_deref(), Ok("250 0.0.0.0 GET / 0 -"), "{time}");
    }
}

const TABLE: &str = "Requests, January\r\n\r\nTime,Note,Client IP,request.headers.X-Api-Key,\r\n\
1798884005.25,\"two\r\nlines\",10.0.0.1,\"a,\"\"b\"\"\",\r\n,,,\r\n\r\n\
1798884006,5\" disk,10.0.0.2,NULL\r\n";

#[test]
fn rows_keep_their_values_and_lines_however_the_table_was_saved() {
    let expected = [
        (4, Ok(r#"250 10.0.0.1 GET / 0 a,"b""#.to_owned())),
        (8, Ok("1000 10.0.0.2 GET / 0 -".to_owned())),
    ];
    let separated = |by| TABLE.replace(',', by).replace(&format!("a{by}"), "a,");
    let utf16 = format!("\u{feff}{}", separated("\t"));
    for file in [
        TABLE.into(),
        TABLE.replace('\r', "").trim_end().into(),
        format!("\u{feff}{}", separated(";")).into_bytes(),
        utf16.encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ] {
        assert_eq!(read_file(file).unwrap(), expected);
    }
}

#[test]
fn a_damaged_row_is_never_a_request() {
    for (row, reason) in [
        ("1798884005,a,b,10.0.0.1,k\n", Reason::RaggedRow),
        ("1798884005,a,10.0.0.1", Reason::RaggedRow),
        ("1798884005,a,10.0.0.1,\"cut of", Reason::RaggedRow),
        ("1.79888E+09,a,10.0.0.1,k\n", Reason::SpreadsheetTime),
        ("46389.41672,a,10.0.0.1,k\n", Reason::SpreadsheetTime),
    ] {
        assert_eq!(read_file(format!("{TABLE}{row}")).unwrap()[2..], [(9, Err(reason))], "{row}");
    }
    for swallowed in [2, 100_000] {
        let file =
            format!("{TABLE}1,a,10.0.0.1,\"k\n{}", "1798884005,a,10.0.0.1,k\n".repeat(swallowed));
        assert!(
            read_file(file).unwrap_err().to_string().contains("line 9: a quote is never closed")
        );
    }
}

#[test]
fn an_array_gives_the_same_requests_on_one_line_or_many() {
    let record = |n| serde_json::json!({"line": APACHE.replace("/a?", &format!("/{n}]}}\\\\?")), "tags": [{}]});
    let records: Vec<_> = (0..2000).map(record).collect();
    let pretty = |value: &serde_json::Value| format!("{value:#}\n");
    let lines = |file: String| {
        let (lines, requests): (Vec<_>, Vec<_>) = read_file(file).unwrap().into_iter().unzip();
        let expected = (0..2000).map(|n| Ok(format!("0 10.0.0.1 POST /{n}]}}\\?b=1 401 -")));
        assert_eq!(requests, expected.collect::<Vec<_>>());
        [lines[0], lines[1999]]
    };
    assert_eq!(lines(serde_json::to_string(&records).unwrap()), [1, 2000]);
    assert_eq!(lines(records.iter().map(pretty).collect()), [1, 1999 * 6 + 1]);
    assert_eq!(lines(pretty(&records.into()).replace('\n', "\r\n")), [2, 1999 * 6 + 2]);

    let cut = read_file(r#"[{"time":1798884005,"path":"/"},7,{"time":1,"pa"#).unwrap();
    assert_eq!(cut[1..], [(2, Err(Reason::UnknownFormat)), (3, Err(Reason::JsonCutShort))]);
}

#[test]
fn no_damage_to_a_log_makes_the_parser_panic() {
    let logs = [
        r#"10.0.0.1 - é [02/Jan/2027:10:00:05 +0000] "GET /\x41é HTTP/1.1" 200 5 "\"" "é" "k""#,
        r#"{"time":"2027-01-02T10:00:05Z","ts":1.5e9,"request":{"headers":{"x-api-key":["\u00e9"]}}}"#,
        r#"[{"time":1798884005,"path":"/\"é"}, {"log":"{\"time\":1,\"url\":\"/\"}"}]"#,
        INGRESS_NGINX,
        APACHE,
        ENVOY,
        ISTIO,
        HAPROXY,
        ALB,
        CLASSIC,
        TABLE,
    ];
    let mut rng = fastrand::Rng::with_seed(1);
    let damaged = (0..5500).map(|round| {
        let mut chars: Vec<char> = logs[round % logs.len()].chars().collect();
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..chars.len());
            chars[at] = rng.choice("é\\\"[]{} .:/9-e#,<\n".chars().collect::<Vec<_>>()).unwrap();
        }
        chars.truncate(rng.usize(..chars.len() * 4));
        read_file(String::from_iter(chars)).unwrap_or_default()
    });
    let readable = damaged.filter(|records| records.iter().any(|record| record.1.is_ok())).count();
    assert!((500..5000).contains(&readable), "{readable}");
}
