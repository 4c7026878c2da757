//! Which quota headers a policy sends.

use headgate_crds::{HeaderStyle, ResponseStyle};

#[derive(Clone, Copy, Default)]
pub struct HeaderStyles {
    pub standard: bool,
    pub draft6: bool,
    pub legacy: bool,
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
        }
    }

    pub fn count(self) -> u8 {
        u8::from(self.standard) + u8::from(self.draft6) + u8::from(self.legacy)
    }
}
