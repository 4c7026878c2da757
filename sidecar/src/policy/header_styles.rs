//! Which quota headers a policy sends.

use headgate_crds::{HeaderStyle, ResponseStyle};

#[derive(Clone, Copy, Default)]
pub struct HeaderStyles {
    pub standard: bool,
    pub draft6: bool,
    pub legacy: bool,
    /// False for a policy that leaves `response.headers` out.
    is_chosen: bool,
}

impl HeaderStyles {
    pub fn of(response: &ResponseStyle) -> Self {
        let has = |style| {
            response.headers.as_deref().unwrap_or(&[HeaderStyle::Standard]).contains(&style)
        };
        Self {
            standard: has(HeaderStyle::Standard),
            draft6: has(HeaderStyle::Draft6),
            legacy: has(HeaderStyle::Legacy),
            is_chosen: response.headers.is_some(),
        }
    }

    /// The styles for a request that both policies cover. A policy may be hiding its quotas on
    /// purpose, so a style must be in every list. A policy with no list has no say.
    pub fn and(self, other: Self) -> Self {
        match (self.is_chosen, other.is_chosen) {
            (true, true) => Self {
                standard: self.standard && other.standard,
                draft6: self.draft6 && other.draft6,
                legacy: self.legacy && other.legacy,
                is_chosen: true,
            },
            (true, false) => self,
            (false, _) => other,
        }
    }

    pub fn count(self) -> u8 {
        u8::from(self.standard) + u8::from(self.draft6) + u8::from(self.legacy)
    }
}

#[cfg(test)]
mod tests {
    use HeaderStyle::*;

    use super::*;

    #[test]
    fn a_style_is_sent_if_every_policy_that_lists_styles_lists_it() {
        let of = |listed: Option<&[HeaderStyle]>| {
            HeaderStyles::of(&ResponseStyle {
                headers: listed.map(Into::into),
                ..Default::default()
            })
        };
        let sent = |styles: HeaderStyles| [styles.standard, styles.draft6, styles.legacy];
        for (one, other, expected) in [
            (of(None), of(None), [true, false, false]),
            (of(None), of(Some(&[Legacy])), [false, false, true]),
            (of(None), of(Some(&[])), [false; 3]),
            (of(Some(&[Standard])), of(Some(&[Draft6, Legacy])), [false; 3]),
            (of(Some(&[Standard, Draft6])), of(Some(&[Draft6, Legacy])), [false, true, false]),
        ] {
            assert_eq!([sent(one.and(other)), sent(other.and(one))], [expected; 2]);
        }
    }
}
