use std::{
    fs::{self, File},
    os::unix::fs::PermissionsExt,
    path::Path,
    process::Command,
    thread::sleep,
    time::{Duration, Instant},
};

use serde_json::Value;
use tempfile::TempDir;

pub const HEADGATE: &str = env!("CARGO_BIN_EXE_headgate");
pub const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples");

/// A folder to run the command in.
pub struct Desk(TempDir);

#[derive(Debug)]
pub struct Outcome {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Desk {
    pub fn with(files: &[(&str, &str)]) -> Self {
        let desk = Self(tempfile::tempdir().unwrap());
        files.iter().for_each(|(name, text)| desk.write(name, text));
        desk
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        let path = self.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    /// Stands a shell script in for kubectl.
    pub fn with_kubectl(self, script: &str) -> Self {
        self.write("kubectl", format!("#!/bin/sh\nPATH=/usr/bin:/bin\n{script}"));
        fs::set_permissions(self.path().join("kubectl"), fs::Permissions::from_mode(0o755))
            .unwrap();
        self
    }

    /// `args` is split at white space, and may end in `< FILE`. No real kubectl can be found.
    pub fn command(&self, args: &str) -> Command {
        let (args, input) = args.split_once(" < ").unwrap_or((args, "/dev/null"));
        let mut command = Command::new(HEADGATE);
        command.args(args.split_whitespace()).current_dir(self.path());
        command.env_clear().env("PATH", self.path()).env("TMPDIR", self.path());
        command.stdin(File::open(self.path().join(input)).unwrap());
        command
    }

    pub fn run(&self, args: &str) -> Outcome {
        Outcome::of(&mut self.command(args))
    }
}

impl Outcome {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        Self { code: output.status.code().unwrap(), stdout, stderr }
    }

    /// Checks the exit code, and that each of `texts` was printed on either stream.
    #[track_caller]
    pub fn says(self, code: i32, texts: &[&str]) -> Self {
        let printed = format!("{}{}", self.stdout, self.stderr);
        assert_eq!(self.code, code, "{printed}");
        assert!(!printed.contains(|c: char| c.is_control() && c != '\n'), "{printed:?}");
        for text in texts {
            assert!(printed.contains(text), "no {text:?} in:\n{printed}");
        }
        self
    }

    #[track_caller]
    pub fn hides(self, secret: &str) -> Self {
        assert!(!self.stdout.contains(secret) && !self.stderr.contains(secret), "{self:?}");
        self
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("{self:?}"))
    }
}

/// A policy named `api`, whose `spec` gets these lines after its selector, on line 6.
pub fn policy(spec: &str) -> String {
    let spec: String = spec.lines().map(|line| format!("  {line}\n")).collect();
    format!(
        "apiVersion: headgate.dev/v1alpha1\nkind: RateLimitPolicy\nmetadata: {{name: api}}\nspec:\n  selector: {{}}\n{spec}"
    )
}

#[track_caller]
pub fn eventually<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(start.elapsed() < Duration::from_secs(60), "waited in vain for {what}");
        sleep(Duration::from_millis(20));
    }
}
