//! Which limits a request meets, and under which keys.
