//! Measurements for `make bench-cluster`. They print figures, and assert only that those are real.

mod alone {
    use std::time::{Duration, Instant};

    use jiff::Timestamp;
    use serde_json::Value;

    use crate::harness::{KILLABLE, Test, beside_sidecar, load, pod, policy, text};

    fn summary(mut samples: Vec<f64>, unit: &str) -> String {
        samples.sort_by(f64::total_cmp);
        let (count, median) = (samples.len(), samples[samples.len() / 2]);
        format!(
            "median {median:.2} {unit}, {:.2} to {:.2}, of {count}",
            samples[0],
            samples[count - 1]
        )
    }

    /// The end is the sidecars' own log time, so the cluster must share this machine's clock.
    #[test]
    #[ignore = "a measurement; run make bench-cluster"]
    fn from_apply_to_enforced_on_30_pods() {
        const PODS: usize = 30;
        let test = Test::alone("propagation");
        test.deploy_with("api", PODS, "app: {readinessProbe: null}");
        let spec = |limit: u64| format!("limits: [{{name: gate, limit: {limit}, per: 1s}}]");
        test.program("api", &spec(1000));
        let everyone = format!("{} --count {PODS}", test.pod_urls("api").join(" "));

        let mut applies = Vec::new();
        for generation in 2..=16 {
            let limit = if generation % 2 == 0 { 0 } else { 1000 };
            std::thread::sleep(Duration::from_secs(1));
            let start = Timestamp::now();
            test.apply(policy("api", &spec(limit)));
            applies.push((generation, start, Timestamp::now()));
            std::thread::sleep(Duration::from_secs(1));
            assert_eq!(load(&everyone).admitted, limit.min(PODS as u64));
        }

        let logs =
            test.kubectl("logs --selector app=api --container headgate-sidecar --tail -1").ok();
        let lines: Vec<Value> =
            logs.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        let (mut from_start, mut from_exit) = (Vec::new(), Vec::new());
        for (generation, start, exit) in applies {
            let times = lines.iter().filter(|line| line["generation"] == generation);
            let times: Vec<Timestamp> =
                times.map(|l| text(&l["timestamp"]).parse().unwrap()).collect();
            assert_eq!(times.len(), PODS);
            let last = times.into_iter().max().unwrap();
            from_start.push(last.duration_since(start).as_millis_f64());
            from_exit.push(last.duration_since(exit).as_millis_f64());
        }
        println!(
            "\nfrom kubectl's start to the last of {PODS} pods: {}",
            summary(from_start, "ms")
        );
        println!("from kubectl's exit: {}", summary(from_exit, "ms"));
    }

    #[test]
    #[ignore = "a measurement; run make bench-cluster"]
    fn from_creating_a_pod_to_its_being_ready() {
        let test = Test::alone("start");
        test.deploy("api", 2);
        test.apply(policy("api", "limits: [{name: total, limit: 100, per: 1s}]"));
        println!();
        for (kind, metadata) in [
            ("no sidecar", "labels: {headgate.dev/inject: disabled}"),
            ("redirect", "annotations: {headgate.dev/capture: redirect}"),
            ("ports", "annotations: {headgate.dev/capture: ports}"),
        ] {
            let pod =
                pod("api", &format!("{{metadata: {{{metadata}}}, app: {{readinessProbe: null}}}}"));
            let samples = (0..9).map(|_| {
                // The kubelet works in one-second rounds, so start anywhere in one.
                std::thread::sleep(Duration::from_millis(fastrand::u64(..1000)));
                let start = Instant::now();
                test.run(&pod);
                let seconds = start.elapsed().as_secs_f64();
                test.kubectl("delete pod api").ok();
                seconds
            });
            println!("{kind}: {}", summary(samples.collect(), "s"));
        }
    }

    #[test]
    #[ignore = "a measurement; run make bench-cluster"]
    fn memory_of_an_idle_sidecar() {
        let test = Test::alone("memory");
        test.deploy_with("api", 3, KILLABLE);
        test.program("api", "limits: [{name: total, limit: 100, per: 1s}]");
        test.wait_for_condition("api", "Synced", "True");
        assert_eq!(load(&format!("{} --count 30", test.url("api"))).admitted, 30);
        std::thread::sleep(Duration::from_secs(30));
        println!();
        for field in ["VmRSS", "RssAnon"] {
            let megabytes = |pod: &Value| {
                let command = format!("grep {field} /proc/PID/status");
                let line = beside_sidecar(&test, text(&pod["metadata"]["name"]), &command);
                line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() * 1024.0 / 1e6
            };
            println!(
                "{field}: {}",
                summary(test.pods("api").iter().map(megabytes).collect(), "MB")
            );
        }
    }
}
