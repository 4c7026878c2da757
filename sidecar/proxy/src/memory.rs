//! How the proxy uses the memory budget.
//!
//! New work must fit in the budget, or it is refused. Work in progress may overdraw the budget a
//! little, since its data has arrived already. Only past that is a transfer cut, which is better
//! than the kernel killing the process. Charges include the kernel's memory, as a cgroup's do.

use headgate_base::memory::{Budget, Reservation, Share};
use http::Request;

/// The overdraft, as a divisor of the memory limit.
const OVERDRAFT_DIVISOR: usize = 16;
/// More than the buffers of a receiver that reads nothing usually take.
const UNDER_WAY_BYTES: usize = 256 * 1024;
/// With less free than the limit divided by this, idle connections give up their memory early.
const SHORT_DIVISOR: usize = 8;
/// With more free than the limit divided by this, fast sockets get large buffers.
const AMPLE_DIVISOR: usize = 2;

#[derive(Debug, thiserror::Error)]
#[error("the sidecar has no memory to spare; try again shortly")]
pub struct NoMemory;

/// The memory of one socket, connection, stream or buffer.
pub struct Charge {
    budget: &'static Budget,
    reservation: Reservation,
}

impl Charge {
    pub fn new(budget: &'static Budget) -> Self {
        Self { budget, reservation: budget.empty(Share::Connections) }
    }

    /// Raises the charge to at least `bytes` for new work.
    pub fn reserve(&mut self, bytes: usize) -> Result<(), NoMemory> {
        let more = bytes.saturating_sub(self.reservation.bytes());
        if more == 0 || self.reservation.try_grow(more) { Ok(()) } else { Err(NoMemory) }
    }

    pub fn reserve_more(&mut self, bytes: usize) -> Result<(), NoMemory> {
        self.reserve(self.reservation.bytes() + bytes)
    }

    /// Raises the charge to at least `bytes` for work in progress.
    pub fn hold(&mut self, bytes: usize) -> Result<(), NoMemory> {
        self.overdraw(bytes, self.budget.limit() / OVERDRAFT_DIVISOR)
    }

    /// As [`Self::hold`], for a stream that has passed on `passed` bytes so far. If it is well under
    /// way and finds no room, it moves to the share for bodies, whose floor a flood of new streams
    /// cannot take.
    pub fn hold_stream(&mut self, bytes: usize, passed: usize) -> Result<(), NoMemory> {
        let held = self.hold(bytes);
        if held.is_ok() || passed <= UNDER_WAY_BYTES {
            return held;
        }
        self.reservation = self.budget.try_reserve(Share::Bodies, bytes).ok_or(NoMemory)?;
        Ok(())
    }

    /// Raises the charge for a reply that can still be refused cleanly. It leaves half of the
    /// overdraft to those that cannot.
    pub fn begin_download(&mut self, bytes: usize) -> Result<(), NoMemory> {
        self.overdraw(bytes, self.budget.limit() / OVERDRAFT_DIVISOR / 2)
    }

    /// Sets the charge whatever the budget has left, for memory that cannot be refused.
    pub fn force(&mut self, bytes: usize) {
        self.reservation.resize(bytes);
    }

    /// Lowers the charge to at most `bytes`.
    pub fn lower(&mut self, bytes: usize) {
        self.reservation.resize(bytes.min(self.reservation.bytes()));
    }

    pub fn is_budget_short(&self) -> bool {
        self.budget.room(Share::Connections) < self.budget.limit() / SHORT_DIVISOR
    }

    pub fn is_budget_ample(&self) -> bool {
        self.budget.room(Share::Connections) > self.budget.limit() / AMPLE_DIVISOR
    }

    fn overdraw(&mut self, bytes: usize, overdraft: usize) -> Result<(), NoMemory> {
        if self.reserve(bytes).is_err() {
            let used = self.budget.used(Share::Connections) + bytes - self.reservation.bytes();
            if used > self.budget.allowance(Share::Connections) + overdraft {
                return Err(NoMemory);
            }
            self.reservation.resize(bytes);
        }
        Ok(())
    }
}

/// The memory of a parsed head: its text, and an entry of a map for each header.
pub fn head_bytes<B>(request: &Request<B>) -> usize {
    const ENTRY_BYTES: usize = 112;
    let target = request.uri().path_and_query().map_or(0, |target| target.as_str().len());
    let headers = request.headers().iter();
    target
        + headers
            .map(|(name, value)| name.as_str().len() + value.len() + ENTRY_BYTES)
            .sum::<usize>()
}
