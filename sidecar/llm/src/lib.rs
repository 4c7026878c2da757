//! What Headgate knows about LLM APIs, with no sockets, clock or async.
//!
//! A call goes one way: [`Route`] names its API, [`Request`] reads and estimates it, [`Terms`] turn
//! the estimate into a reservation, [`ReplyReader`] finds what was used, and [`Terms`] settle it.
//! [`provider`] writes and reads the providers' own errors and rate-limit headers.

mod account;
mod encoding;
pub mod provider;
mod reply;
mod request;
mod rough;
mod route;

pub use account::{Accounting, Bill, Price, Reservation, Terms, Unit, closest};
pub use encoding::{Encoding, Undecodable};
pub use reply::{Input, Outcome, ReplyReader, Usage};
pub use request::{Estimate, Request, Tokenizer, Unreadable};
pub use route::{Api, Route};
