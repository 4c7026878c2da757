//! Reaches the sidecar's process through a shell beside it, since its image has none.

use super::{Test, ensure, eventually, items};

/// For a pod whose sidecar these functions can reach.
pub const KILLABLE: &str = "spec:
  shareProcessNamespace: true
  initContainers:
    - name: shell
      image: localhost/busybox:1
      restartPolicy: Always
      command: [sh, -c, 'trap exit TERM; sleep 3600 & wait']
      securityContext: {runAsUser: 65532}";

/// Runs a command in which `PID` stands for the sidecar's process ID.
pub fn beside_sidecar(test: &Test, pod: &str, command: &str) -> String {
    let shell = format!("exec {pod} --container shell --");
    let pid = test.kubectl(&format!("{shell} pidof headgate-sidecar")).ok();
    test.kubectl(&format!("{shell} {}", command.replace("PID", pid.trim()))).ok()
}

/// Ends a sidecar with SIGKILL, and waits until its successor is ready.
pub fn kill_sidecar(test: &Test, pod: &str) {
    beside_sidecar(test, pod, "kill -KILL PID");
    eventually("the sidecar to restart", || {
        let all = test.get(&format!("pod {pod}"))["status"]["initContainerStatuses"].take();
        ensure(all, |all| items(all).iter().any(|c| c["restartCount"] == 1 && c["ready"] == true))
    });
    test.kubectl(&format!("wait pod {pod} --for condition=Ready --timeout 90s")).ok();
}
