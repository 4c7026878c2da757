//! What the layers below hand up to the limiter.

use std::collections::VecDeque;

use crate::limit::Ruling;
use crate::{Charge, KeyId, LimitId, Message, NodeStats, PodId, Ticket};

#[derive(Default)]
pub(crate) struct Output {
    pub messages: VecDeque<(PodId, Message)>,
    pub events: VecDeque<Event>,
    /// When the next tick is needed.
    pub due: u64,
    pub stats: NodeStats,
}

impl Output {
    pub fn wake_at(&mut self, mono: u64) {
        self.due = self.due.min(mono);
    }
}

/// News for waiting requests.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Event {
    /// The arbiter ruled on `charge`, at `at`.
    Ruled { ticket: Ticket, charge: Charge, ruling: Ruling, at: u64 },
    /// Something changed, so decide again.
    Retry(Ticket),
    /// The arbiter did not answer, or could not. Decide again after `pause`.
    Failed { ticket: Ticket, pause: u64 },
    /// Bookings that start later than `after` may start `by` sooner.
    Advance { limit: LimitId, key: KeyId, by: u64, after: u64 },
}
