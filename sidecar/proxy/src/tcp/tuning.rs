//! Options that size a socket's buffers. Most exist only on Linux; other systems only run the CLI's demo.
//!
//! Errors are ignored. A dead socket fails at its next read, and a kernel that lacks an option is
//! only slower.

use socket2::Socket;

/// Stops the kernel from resizing the buffer. `bytes` is as the kernel counts, twice `SO_RCVBUF`.
pub fn fix_receive_buffer(socket: &Socket, bytes: usize) {
    let _ = socket.set_recv_buffer_size(bytes / 2);
}

#[cfg(not(target_os = "linux"))]
pub use self::elsewhere::*;
#[cfg(target_os = "linux")]
pub use self::linux::*;

#[cfg(target_os = "linux")]
mod linux {
    use std::os::fd::AsRawFd;

    use libc::c_int;
    use socket2::Socket;

    pub fn limit_unsent(socket: &Socket, bytes: usize) {
        let _ = socket.set_tcp_notsent_lowat(bytes as u32);
    }

    /// For a socket with a small buffer that is about to connect. The handshake settles the window's
    /// scale for good, and a buffer that is fixed at that moment would cap the window at 64 KiB.
    /// This leaves the buffer small but not fixed (Linux 5.14).
    pub fn keep_window_scalable(socket: &Socket) {
        set_option(socket, libc::SOL_SOCKET, libc::SO_BUF_LOCK, 0);
    }

    /// Linux keeps a separate cap on the window, which many versions do not raise with the buffer.
    pub fn allow_window(socket: &Socket, bytes: usize) {
        set_option(socket, libc::IPPROTO_TCP, libc::TCP_WINDOW_CLAMP, bytes as c_int);
    }

    pub fn send_flags(ends_segment: bool) -> c_int {
        libc::MSG_NOSIGNAL | if ends_segment { libc::MSG_EOR } else { 0 }
    }

    #[expect(unsafe_code, reason = "socket2 has no method for these options")]
    fn set_option(socket: &Socket, level: c_int, name: c_int, value: c_int) {
        let length = size_of::<c_int>() as libc::socklen_t;
        // SAFETY: the descriptor is open, and the kernel only reads `length` bytes of `value`.
        unsafe {
            libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const value).cast(), length)
        };
    }
}

#[cfg(not(target_os = "linux"))]
mod elsewhere {
    use socket2::Socket;

    pub fn limit_unsent(_: &Socket, _: usize) {}

    pub fn keep_window_scalable(_: &Socket) {}

    pub fn allow_window(_: &Socket, _: usize) {}

    pub fn send_flags(_: bool) -> i32 {
        0
    }
}
