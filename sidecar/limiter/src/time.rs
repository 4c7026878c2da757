//! Time in nanoseconds, and the UTC calendar.

use std::time::Duration;

use jiff::{Timestamp, civil, tz::Offset};

use crate::{Now, Period};

pub(crate) const MS: u64 = 1_000_000;
pub(crate) const SECOND: u64 = 1000 * MS;
pub(crate) const HOUR: u64 = 3600 * SECOND;
pub(crate) const DAY: u64 = 24 * HOUR;
const WEEK: u64 = 7 * DAY;
const MEAN_MONTH: u64 = 1461 * DAY / 48;

/// No period or wait is longer, so sums of a few never overflow.
pub(crate) const CENTURY: u64 = 1200 * MEAN_MONTH;
pub(crate) const NEVER: u64 = u64::MAX;

/// The longest that spending waits to be reported, and a level to be copied to the backup.
pub(crate) const ROUND: u64 = 100 * MS;

pub(crate) fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().min(CENTURY.into()) as u64
}

/// `amount * numerator / denominator`, rounded down, with no overflow on the way.
pub(crate) fn scale(amount: u64, numerator: u64, denominator: u64) -> u64 {
    let product = u128::from(amount) * u128::from(numerator);
    u64::try_from(product / u128::from(denominator.max(1))).unwrap_or(u64::MAX)
}

pub(crate) fn div_ceil(dividend: u128, divisor: u64) -> u64 {
    let divisor = divisor.max(1);
    // The narrow division is several times as fast, and nearly always enough.
    match u64::try_from(dividend) {
        Ok(narrow) => narrow.div_ceil(divisor),
        Err(_) => u64::try_from(dividend.div_ceil(divisor.into())).unwrap_or(u64::MAX),
    }
}

impl Now {
    /// Both clocks at another reading of the monotonic one.
    pub(crate) fn at(self, mono: u64) -> Self {
        let wall = self.wall.saturating_add_signed(mono.wrapping_sub(self.mono) as i64);
        Self { mono, wall }
    }

    pub(crate) fn since(self, mono: u64) -> u64 {
        self.mono.saturating_sub(mono)
    }

    pub(crate) fn until(self, mono: u64) -> u64 {
        mono.saturating_sub(self.mono)
    }

    /// A compact stamp. It wraps after 49 days, so compare only by `wrapping_sub`.
    pub(crate) fn millis(self) -> u32 {
        (self.mono / MS) as u32
    }
}

/// One window of the calendar.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    /// Counted from the epoch, wrapping.
    pub index: u32,
    pub length: u64,
    /// Unix nanoseconds.
    pub end: u64,
}

impl Period {
    pub(crate) fn nanos(self) -> u64 {
        match self {
            Self::Every(duration) => nanos(duration).max(1),
            Self::Months(months) => u64::from(months.clamp(1, 1200)) * MEAN_MONTH,
        }
    }

    /// The window that `wall` falls in.
    pub(crate) fn span(self, wall: u64) -> Span {
        let wall = wall.min(3 * CENTURY);
        let length = self.nanos();
        if let Self::Months(_) = self {
            return months_span((length / MEAN_MONTH) as i32, wall);
        }
        // The epoch was a Thursday.
        let shift = if length.is_multiple_of(WEEK) { 3 * DAY } else { 0 };
        let index = (wall + shift) / length;
        Span { index: index as u32, length, end: (index + 1) * length - shift }
    }
}

fn months_span(months: i32, wall: u64) -> Span {
    let moment = Timestamp::from_second((wall / SECOND) as i64).unwrap_or_default();
    let date = Offset::UTC.to_datetime(moment).date();
    let index = ((i32::from(date.year()) - 1970) * 12 + i32::from(date.month()) - 1) / months;
    let start_of = |month: i32| {
        let first = civil::date((1970 + month / 12) as i16, (month % 12 + 1) as i8, 1);
        nanos_since_epoch(first)
    };
    let (start, end) = (start_of(index * months), start_of((index + 1) * months));
    Span { index: index as u32, length: end - start, end }
}

fn nanos_since_epoch(date: civil::Date) -> u64 {
    date.duration_since(civil::date(1970, 1, 1)).as_secs() as u64 * SECOND
}
