//! Turns a record into a request.

use std::net::{IpAddr, Ipv4Addr};

use headgate_rules::forwarded::UNSAFE_IN_URI;
use http::{HeaderValue, Method, Request, Uri, request::Parts};
use percent_encoding::utf8_percent_encode;

use super::{
    Columns, Fields, MILLISECOND, Reason, SECOND, State, Values, json,
    slot::*,
    text, time,
    value::{self, is_placeholder},
};

/// How many log tools' records may wrap a line, such as Docker's inside a CloudWatch export.
const MAX_WRAPPERS: u8 = 3;

/// What a record says, beside the request's head.
pub struct Entry {
    /// When the request began, in nanoseconds since the Unix epoch.
    pub time: u64,
    /// `0.0.0.0` if unknown.
    pub client: IpAddr,
    /// 0 if unknown.
    pub status: u16,
    /// 0 if unknown.
    pub millis: u32,
}

/// Reads records of any format, and keeps its buffers between them.
pub struct Parser<'f> {
    fields: &'f Fields,
    text: text::Formats,
    json: json::Names,
    clock: time::Clock,
    /// Of the last request read.
    pub head: Parts,
    /// Of the last request read, for each slot.
    pub states: Vec<State>,
}

impl<'f> Parser<'f> {
    pub fn new(fields: &'f Fields) -> Self {
        Self {
            fields,
            text: text::Formats::new(fields),
            json: json::Names::default(),
            clock: time::Clock::default(),
            head: Request::new(()).into_parts().0,
            states: vec![State::Absent; fields.slots()],
        }
    }

    /// Reads a line of text or JSON.
    pub fn parse<'a>(&mut self, line: &'a str, values: &mut Values<'a>) -> Result<Entry, Reason> {
        values.clear();
        if memchr::memchr(b'\r', line.as_bytes()).is_some() {
            return Err(Reason::CarriageReturn);
        }
        self.read_line(line, values)?;
        self.interpret(values, false)
    }

    /// Reads a row of a table, as [`Records`](super::Records) gives it.
    pub fn parse_row<'a>(
        &mut self,
        row: &'a str,
        columns: &Columns,
        values: &mut Values<'a>,
    ) -> Result<Entry, Reason> {
        values.clear();
        columns.read(row, values)?;
        self.interpret(values, columns.may_group_by_dots)
    }

    fn read_line<'a>(&mut self, line: &'a str, values: &mut Values<'a>) -> Result<(), Reason> {
        let (collected_at, rest) = text::split_prefix(line);
        if rest.starts_with('{') {
            self.json.read(rest, self.fields, values)?;
            collected_at.inspect(|time| values.fall_back(TIME, time));
            return Ok(());
        }
        self.text.read(rest, collected_at, values)
    }

    /// If a record has no URL but has a message that is a request, the message takes its place.
    fn unwrap_message(&mut self, values: &mut Values<'_>, wrappers: u8) {
        let has_url = |values: &Values<'_>| values.get(URL).or(values.get(REQUEST_LINE)).is_some();
        let Some(message) = values.get(MESSAGE) else { return };
        if has_url(values) || wrappers == MAX_WRAPPERS {
            return;
        }
        let message = message.trim_ascii().to_owned();
        let mut inner = Values::new(self.fields);
        if self.read_line(&message, &mut inner).is_ok() {
            self.unwrap_message(&mut inner, wrappers + 1);
            if has_url(&inner) || inner.get(METHOD).or(inner.get(CLIENT)).is_some() {
                values.replace_with(inner);
            }
        }
    }

    fn interpret(
        &mut self,
        values: &mut Values<'_>,
        may_group_by_dots: bool,
    ) -> Result<Entry, Reason> {
        self.unwrap_message(values, 0);
        let written = values.get(TIME).ok_or(Reason::NoTime)?;
        let mut time = self.clock.read(written).ok_or(Reason::TimeNotUnderstood)?;
        let client = values.get(CLIENT).and_then(value::address);
        let status = values.get(STATUS).and_then(value::status);
        let duration = Duration::of(values);
        let clear = duration.filter(|it| !(may_group_by_dots && it.may_be_thousands()));
        let millis = clear.and_then(|duration| value::millis(duration.text, duration.unit));

        let states = &mut self.states[..];
        let has_line = values.get(REQUEST_LINE).is_some();
        for slot in [METHOD, URL] {
            let is_known = has_line || values.get(slot).is_some();
            states[slot] = if is_known { State::Known } else { State::Absent };
        }
        states[CLIENT] = State::of(values.get(CLIENT), client);
        states[STATUS] = State::of(values.get(STATUS), status);
        states[MILLIS] = State::of(duration.map(|duration| duration.text), millis);
        for (slot, state) in states.iter_mut().enumerate().skip(MODEL) {
            *state = match values.get(slot) {
                None => State::Absent,
                Some(text) if is_placeholder(text) => State::Placeholder,
                Some(_) => State::Known,
            };
        }
        if !self.is_request(values) {
            return Err(Reason::NoRequest);
        }
        if is_outbound(values, client) {
            return Err(Reason::Outbound);
        }
        self.read_head(values)?;

        if let Some(millis) = millis.filter(|_| duration.is_some_and(|it| it.ends_at_time)) {
            // Keep a whole-second time whole, since a fraction would suggest precision that the log
            // lacks.
            let is_fine = written.contains('.') || !time.is_multiple_of(SECOND);
            let step = if is_fine { MILLISECOND } else { SECOND };
            time = time.saturating_sub((u64::from(millis) * MILLISECOND + step / 2) / step * step);
        }
        Ok(Entry {
            time,
            client: client.unwrap_or(Ipv4Addr::UNSPECIFIED.into()),
            status: status.unwrap_or(0),
            millis: millis.unwrap_or(0),
        })
    }

    /// Programs log other events among their requests, and log tools give each of those a `host`
    /// and a `status` of their own.
    fn is_request(&self, values: &Values<'_>) -> bool {
        let is_event = values.get(MESSAGE).is_some();
        let own = [REQUEST_LINE, METHOD, URL, QUERY, CLIENT, SECONDS, MILLIS].into_iter();
        let mut slots = own.chain(MODEL..self.fields.slots());
        slots
            .any(|slot| values.get(slot).is_some() && !(is_event && Some(slot) == self.fields.host))
            || self.states[STATUS] == State::Known
    }

    fn read_head(&mut self, values: &Values<'_>) -> Result<(), Reason> {
        let (method, url) = match values.get(REQUEST_LINE) {
            Some(line) => {
                let (method, rest) = line.split_once(' ').ok_or(Reason::NotHttp)?;
                let versioned = rest.rsplit_once(' ').filter(|it| it.1.starts_with("HTTP/"));
                (method, versioned.map_or(rest, |it| it.0))
            }
            None => (values.get(METHOD).unwrap_or("GET"), values.get(URL).unwrap_or("/")),
        };
        // Envoy and AWS write this for a request that they could not parse.
        if method == "-" {
            return Err(Reason::NotHttp);
        }
        // Servers take a few characters in a URL that `Uri` does not.
        let parse = |url: &str| {
            url.parse::<Uri>()
                .or_else(|_| utf8_percent_encode(url, UNSAFE_IN_URI).to_string().parse())
        };
        let url = match values.get(QUERY).filter(|_| !url.contains('?')) {
            Some(query) => parse(&format!("{url}?{}", query.trim_start_matches('?'))),
            None => parse(url),
        };
        self.head.uri = url.map_err(|_| Reason::NotHttp)?;
        self.head.method = Method::from_bytes(method.as_bytes()).map_err(|_| Reason::NotHttp)?;
        if self.head.uri.authority().is_some() {
            match (self.head.uri.scheme(), self.fields.host) {
                (Some(_), Some(host)) => self.states[host] = State::Known,
                // Any bare word parses as the target of a CONNECT.
                (None, _) if self.head.method != Method::CONNECT => {
                    self.states[URL] = State::of(self.head.uri.host(), None::<()>);
                }
                _ => {}
            }
        }
        self.head.headers.clear();
        for (name, slot) in self.fields.headers.iter().zip(FIRST_HEADER..) {
            if let Some(text) = values.get(slot) {
                let value =
                    HeaderValue::from_bytes(text.as_bytes()).map_err(|_| Reason::NotHttp)?;
                self.head.headers.insert(name, value);
            }
        }
        Ok(())
    }
}

/// How long a request took, as the log has it.
#[derive(Clone, Copy)]
struct Duration<'v> {
    text: &'v str,
    /// The milliseconds in one, if that is known.
    unit: Option<f64>,
    /// Whether the record's time is that of the request's end.
    ends_at_time: bool,
}

impl<'v> Duration<'v> {
    /// Whether it is written as `1.500` is. Seconds are exempt: nginx writes them so, and few
    /// requests take a thousand.
    fn may_be_thousands(&self) -> bool {
        let number = self.text.trim_end_matches(char::is_alphabetic);
        let is_seconds = match &self.text[number.len()..] {
            "" => self.unit == Some(1e3),
            suffix => suffix == "s",
        };
        let is_grouped = |(whole, rest): (&str, &str)| {
            (1..=3).contains(&whole.len()) && !whole.starts_with('0') && rest.len() == 3
        };
        !is_seconds && number.trim_end().split_once('.').is_some_and(is_grouped)
    }

    fn of(values: &'v Values<'_>) -> Option<Self> {
        let time_field = || values.source(TIME).unwrap_or_default();
        if let Some(text) = values.get(SECONDS) {
            let is_start =
                matches!(time_field(), "start_time" | "startutc" | "request_creation_time");
            return Some(Self { text, unit: Some(1e3), ends_at_time: !is_start });
        }
        if let Some(text) = values.get(MILLIS) {
            return Some(Self { text, unit: Some(1.0), ends_at_time: false });
        }
        let text = values.get(DURATION)?;
        // Three servers call it `duration`, each in its own unit. Their other names tell them apart.
        let names = [TIME, CLIENT, STATUS].map(|slot| values.source(slot).unwrap_or_default());
        let (envoy, traefik, caddy) = ((Some(1.0), false), (Some(1e-6), false), (Some(1e3), true));
        let (unit, ends_at_time) = match names {
            ["start_time", _, "response_code"] | [_, "downstream_remote_address", _] => envoy,
            [_, _, "downstreamstatus"] => traefik,
            ["ts", "remote_ip", _] => caddy,
            _ => (None, false),
        };
        Some(Self { text, unit, ends_at_time })
    }
}

/// A gateway's clusters are `outbound` too, but only a sidecar calls them from the client's own
/// address.
fn is_outbound(values: &Values<'_>, client: Option<IpAddr>) -> bool {
    let Some(cluster) = values.get(UPSTREAM_CLUSTER) else { return false };
    (cluster.starts_with("outbound|") || cluster.starts_with("PassthroughCluster"))
        && client.is_some()
        && client == values.get(UPSTREAM_SOURCE).and_then(value::address)
}
