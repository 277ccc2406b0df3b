//! Runs a command on a terminal, as a person would.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::FromRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::ptr;

pub struct Terminal {
    pub child: Child,
    keys_and_screen: File,
}

impl Terminal {
    pub fn start(mut command: Command) -> Self {
        let (mut ours, mut theirs) = (0, 0);
        let size = libc::winsize { ws_row: 50, ws_col: 200, ws_xpixel: 0, ws_ypixel: 0 };
        // SAFETY: the two descriptors are new. The hook only makes system calls.
        let (ours, theirs) = unsafe {
            assert_eq!(
                libc::openpty(&mut ours, &mut theirs, ptr::null_mut(), ptr::null(), &size),
                0
            );
            command.pre_exec(|| {
                libc::signal(libc::SIGINT, libc::SIG_DFL);
                libc::setsid();
                libc::ioctl(0, libc::TIOCSCTTY, 0);
                libc::alarm(120);
                Ok(())
            });
            (File::from_raw_fd(ours), File::from_raw_fd(theirs))
        };
        let end = || theirs.try_clone().unwrap();
        let child =
            command.env("TERM", "xterm").stdin(end()).stdout(end()).stderr(end()).spawn().unwrap();
        Self { child, keys_and_screen: ours }
    }

    pub fn press(&mut self, keys: &str) {
        self.keys_and_screen.write_all(keys.as_bytes()).unwrap();
    }

    /// What is shown up to the next `text`.
    #[track_caller]
    pub fn await_text(&mut self, text: &str) -> String {
        let (mut shown, mut byte) = (Vec::new(), [0]);
        while !shown.ends_with(text.as_bytes()) {
            let is_open = self.keys_and_screen.read_exact(&mut byte).is_ok();
            assert!(is_open, "{text:?} did not follow {:?}", String::from_utf8_lossy(&shown));
            shown.push(byte[0]);
        }
        String::from_utf8_lossy(&shown).into()
    }
}
