//! What `headgate usage` asks the operator, and the lines of JSON that it gets back.

use std::ops::Range;

use aws_lc_rs::digest::{SHA256, digest};
use headgate_crds::{Quantity, Unit, parse_period_name};
use headgate_proto::control::{ModelUsage, Terms};
use jiff::{Timestamp, civil::DateTime};
use serde::de::{IntoDeserializer, value};
use serde::{Deserialize, Serialize};

use crate::row::{Row, show_fingerprint};

/// On the operator's webhook port.
pub const PATH: &str = "/usage";
pub const TICKET_KIND: &str = "RateLimitUsageRequest";

/// More than daylight saving ever moves the end of a period, in seconds.
const CLOCK_CHANGE: i64 = 2 * 3600;
const EPOCH: DateTime = DateTime::constant(1970, 1, 1, 0, 0, 0, 0);
const DAY: i64 = 86_400;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Query {
    pub namespace: String,
    /// The caller has created an object named [`ticket_name`] of this in the namespace.
    pub token: String,
    pub policy: String,
    pub limit: Option<String>,
    pub period: Period,
    /// One value for each part of the key.
    pub key: Vec<String>,
    pub fingerprint: Option<u64>,
    pub by_model: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Period {
    #[default]
    Current,
    All,
    /// In seconds since 1970 by the clock of each limit's time zone.
    Between(i64, i64),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Answer {
    Line(Box<Line>),
    Error(String),
    /// Without this, the answer was cut short.
    End,
}

/// Amounts are in the limit's base unit, and `spend` is in billionths.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Line {
    pub limit: String,
    pub unit: Unit,
    /// In Unix seconds.
    pub start: i64,
    pub end: i64,
    /// How far the limit's time zone is ahead of UTC, in seconds.
    pub offset: i32,
    /// Empty if the key is a secret.
    pub name: String,
    pub fingerprint: String,
    pub model: String,
    pub used: i64,
    /// 0 if it is not known.
    pub amount: u64,
    pub requests: u64,
    /// Input, cached input, cache writes and output.
    pub tokens: [u64; 4],
    pub spend: u64,
}

/// A hash of the token, since others in the namespace may see the ticket's name.
pub fn ticket_name(token: &str) -> String {
    hex::encode(digest(&SHA256, token.as_bytes()))
}

/// A secret that nobody can guess, as text.
pub fn new_token() -> String {
    let mut bytes = [0; 32];
    aws_lc_rs::rand::fill(&mut bytes).expect("AWS-LC aborts rather than fail");
    hex::encode(bytes)
}

pub fn unit(terms: &Terms) -> Unit {
    let unit: Result<_, value::Error> = Unit::deserialize(terms.unit.as_str().into_deserializer());
    unit.unwrap_or_default()
}

/// An amount of a limit's base unit, as a policy would write it.
pub fn quantity(terms: &Terms, amount: u64) -> Quantity {
    unit(terms).to_quantity(amount)
}

impl std::str::FromStr for Period {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let between = || {
            let (first, length) = parse_period_name(text)?;
            let seconds = |time: DateTime| time.duration_since(EPOCH).as_secs();
            Some(Self::Between(seconds(first), seconds(first.checked_add(length).ok()?)))
        };
        match text {
            "current" => Ok(Self::Current),
            "all" => Ok(Self::All),
            _ => between().ok_or(
                "write a year, a month or a day, such as 2027, 2027-01 or 2027-01-31; or current, or all",
            ),
        }
    }
}

impl Period {
    /// Whether the row's period and this one overlap.
    pub fn has(self, row: &Row, now: i64) -> bool {
        let (start, end) = (row.start + i64::from(row.offset), row.end + i64::from(row.offset));
        match self {
            Self::Current => (row.start..row.end).contains(&now),
            Self::All => true,
            Self::Between(from, to) => start < to && (from <= start || from < end - CLOCK_CHANGE),
        }
    }

    /// A range of Unix seconds that every row of this period overlaps, for a store to search by.
    pub fn bounds(self, now: i64) -> Range<i64> {
        let last = Timestamp::MAX.as_second();
        match self {
            Self::Current => now..now + 1,
            Self::All => 0..last,
            Self::Between(from, to) => from.clamp(DAY, last) - DAY..to.clamp(0, last - DAY) + DAY,
        }
    }
}

/// The lines of output for a row. A key whose requests were all refunded has none.
pub fn lines(terms: &Terms, row: &Row, by_model: bool) -> impl Iterator<Item = Line> + use<> {
    let mut models = if by_model { row.models.clone() } else { vec![row.total()] };
    models.retain(|usage| usage.used != 0 || usage.requests > 0);
    models.sort_by_key(|usage| std::cmp::Reverse(usage.used));
    let line = Line {
        limit: terms.name.clone(),
        unit: unit(terms),
        start: row.start,
        end: row.end,
        offset: row.offset,
        name: row.name.clone(),
        fingerprint: show_fingerprint(row.key),
        amount: row.amount,
        ..Line::default()
    };
    models.into_iter().map(move |usage: ModelUsage| Line {
        tokens: [
            usage.input_tokens,
            usage.cached_input_tokens,
            usage.cache_write_tokens,
            usage.output_tokens,
        ],
        used: usage.used,
        requests: usage.requests,
        spend: usage.spend,
        model: usage.model,
        ..line.clone()
    })
}
