//! Taking a request through all of its limits: every enforcing one is charged, or none.

mod decide;
mod queue;
mod settle;
mod wait;

pub(crate) use queue::Queue;

use crate::cluster::Cluster;
use crate::hash::mix;
use crate::keys::{Key, Limit, Output};
use crate::time::{Clock, Time};
use crate::{Charge, KeyId, LimitId};

/// The request path's view of the limiter, for one call.
pub(crate) struct Requests<'a> {
    pub cluster: &'a mut Cluster,
    pub queue: &'a mut Queue,
    pub out: &'a mut Output,
    pub now: Clock,
}

/// How far a request has come, apart from its readings.
#[derive(Clone, Copy, Debug, Default)]
struct Progress {
    /// It is a dry-run limit's one charge, run in the background as if it were enforced.
    is_dry_run: bool,
    /// It must not be held.
    is_undelayable: bool,
    /// There is no room for it to wait for another pod.
    is_approximate: bool,
    /// When it was first held, for a limit with no bookings.
    held_since: Option<Time>,
    /// It has a place in a queue, so a full queue does not turn it away.
    is_queued: bool,
    /// The charge for which it has a place in a scheduler's queue.
    place: Option<u16>,
    /// When it stops waiting for other pods.
    deadline: Option<Time>,
}

/// What a request does next. Each `usize` is the index of one of its charges.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Next {
    /// Every limit is charged. The request may start at this time.
    Start(Time),
    Refuse,
    Ask(usize),
    /// Be held, and try again at this time.
    Sleep(usize, Time),
    /// Try again at this time, as nobody could decide yet.
    Retry(usize, Time),
}

impl Requests<'_> {
    #[inline]
    fn limit(&self, id: LimitId) -> Option<&Limit> {
        self.cluster.limit(id).map(|(state, _)| &state.keys)
    }

    fn is_scheduled(&self, charge: Charge) -> bool {
        self.limit(charge.limit).is_some_and(|limit| limit.spec().is_scheduled())
    }

    /// Names the requests that count toward one `max_queued`: a key's, or with `share` one flow's.
    fn queue_of(&self, charge: Charge) -> (LimitId, KeyId) {
        let flow = u64::from(charge.tenant.0) << 8 | u64::from(charge.priority);
        let key =
            if self.is_scheduled(charge) { KeyId(mix(charge.key.0, flow)) } else { charge.key };
        (charge.limit, key)
    }

    /// How many requests are held in the charge's queue.
    #[inline]
    fn held(&self, charge: Charge) -> usize {
        if self.queue.by_key.is_empty() { 0 } else { self.queue.held(self.queue_of(charge)) }
    }

    /// `None` if the limit is no longer configured.
    #[inline(always)]
    fn on_key<T>(&mut self, charge: Charge, act: impl FnOnce(&mut Key) -> T) -> Option<T> {
        let (state, mut cx) = self.cluster.limit_mut(charge.limit, self.out, self.now)?;
        Some(Key::with(&mut state.keys, &charge, &mut cx, act))
    }
}
