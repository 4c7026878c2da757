//! What the sidecar tells the operator about itself.

use std::sync::atomic::Ordering::Relaxed;

use headgate_base::{counters::Fault, threads};
use headgate_crds::BILLION;
use headgate_proto::control::{
    self, KeyCount, LimitReport, MemoryShortage, PolicyReport, Report, Traffic,
};
use headgate_rules::Rule;
use prometheus_client::metrics::gauge::Gauge;
use tokio::time::Instant;

use super::{ConsumerSets, Control, operator};
use crate::policy::{KeyNotes, Policy, shedder::Shedder};

impl operator::Host for &'static Control {
    fn apply(&self, config: control::Config, consumers: ConsumerSets) {
        let compiled = self.compile(config, consumers);
        for error in &compiled.errors {
            self.process.counters.fault(Fault::BadConfig);
            tracing::error!(error, "part of the config is refused");
        }
        self.enforce(compiled);
        threads::give_back_all_memory();
    }

    fn max_consumer_bytes(&self) -> usize {
        Control::max_consumer_bytes(self)
    }

    fn report(&self) -> Report {
        Control::report(self)
    }

    fn take_usage(&self, is_wanted: &dyn Fn(&str) -> bool) -> operator::Usage {
        operator::Usage { pages: self.journal.take(is_wanted), wanted: self.new_keys(is_wanted) }
    }

    fn note_unstored(&self, bytes: usize) {
        self.journal.note_unstored(bytes);
    }

    fn restore(&self, levels: control::LimitLevels) {
        let config = self.config.load();
        let policies = config.policies.iter().filter(|policy| policy.uid == levels.policy);
        policies.for_each(|policy| Control::restore(self, policy, &levels));
    }

    fn expose(&self, connected: Gauge) {
        let help = "1 while the stream to the operator is up and has delivered a config";
        self.process.counters.register("operator_connected", help, connected);
    }
}

impl Control {
    /// The same state always gives the same report, so an idle sidecar sends none.
    fn report(&self) -> Report {
        let config = self.config.load();
        let mut policies: Vec<_> =
            config.policies.iter().map(|policy| self.policy_report(policy)).collect();
        for report in &mut policies {
            report.adjustments_version = config.adjustments.get(&report.uid).copied().unwrap_or(0);
        }
        for (uid, error) in &config.refused {
            match policies.iter_mut().find(|report| report.uid == *uid) {
                Some(report) => report.error = error.clone(),
                None => policies.push(PolicyReport {
                    uid: uid.clone(),
                    error: error.clone(),
                    ..Default::default()
                }),
            }
        }
        Report { boot_id: self.engine.boot_id(), policies, ..Default::default() }
    }

    fn policy_report(&self, policy: &Policy) -> PolicyReport {
        let health = self
            .engine
            .read(|limiter, now| limiter.group_health(policy.group, now))
            .unwrap_or_default();
        let mut silent_peers: Vec<_> =
            health.silent.iter().filter_map(|peer| self.peers.directory.name(*peer)).collect();
        silent_peers.sort();
        let tls_ports = self.proxy.ports.tls().into_iter().filter(|port| policy.covers_port(*port));
        let verifier = policy.verifier.as_ref();
        let tokens =
            verifier.into_iter().flat_map(|it| it.outcomes()).filter(|(_, count)| *count > 0);
        PolicyReport {
            uid: policy.uid.clone(),
            generation: policy.generation,
            error: String::new(),
            adjustments_version: 0,
            last_relay: policy.last_relay.load(Relaxed),
            silent_peers,
            limits: policy
                .own_rules()
                .iter()
                .zip(&policy.notes)
                .enumerate()
                .map(|(at, (rule, notes))| LimitReport {
                    tenants: policy.tenants(at, self.engine),
                    ..self.limit_report(rule, notes)
                })
                .chain(policy.shedder.as_deref().map(shedding_report))
                .collect(),
            memory_shortage: self.memory_shortage(),
            traffic: Some(Traffic {
                untrusted_forwards: policy.untrusted_forwards.load(Relaxed),
                calls_without_usage: policy.doubts.without_usage(),
                guessed_prices: policy.doubts.guessed_prices(),
                tls_ports: tls_ports.map(u32::from).collect(),
                tls_faults: super::tls::faults(&self.proxy.ports),
                tokens: tokens.map(|(outcome, count)| (outcome.into(), count)).collect(),
                jwks_error: verifier.and_then(|it| it.fetch_error()).unwrap_or_default(),
            }),
        }
    }

    fn memory_shortage(&self) -> Option<MemoryShortage> {
        let shares = self.shortages.recent(Instant::now());
        (!shares.is_empty()).then(|| MemoryShortage {
            limit_bytes: self.process.memory.limit() as u64,
            shares: shares.into_iter().map(|share| share.name().into()).collect(),
        })
    }

    fn limit_report(&self, rule: &Rule, notes: &KeyNotes) -> LimitReport {
        let stats = self
            .engine
            .read(|limiter, now| limiter.limit_stats(rule.spec.id, now))
            .unwrap_or_default();
        let budget = stats.budget.unwrap_or_default();
        LimitReport {
            name: rule.limit.name.clone(),
            revision: rule.spec.revision,
            allowed: stats.allowed,
            refused: stats.refused,
            would_refuse: stats.would_refuse,
            would_refuse_reasons: notes
                .would_deny
                .lock()
                .iter()
                .map(|(reason, count)| ((*reason).into(), *count))
                .collect(),
            keyless: notes.keyless.load(Relaxed),
            top_keys: stats
                .most_refused
                .iter()
                .map(|&(key, refused)| KeyCount { key: notes.show(key), refused })
                .collect(),
            tenants: Vec::new(),
            needed_limit: stats.needed_limit.unwrap_or(0),
            used: budget.used,
            resets_at: (budget.resets_at / BILLION) as i64,
        }
    }
}

/// In the form of a limit's report, with tiers for keys.
fn shedding_report(shedder: &Shedder) -> LimitReport {
    let (refused, would_refuse) = shedder.shed();
    let tiers = shedder.tiers.iter();
    LimitReport {
        name: headgate_crds::SHEDDING.into(),
        revision: shedder.revision,
        allowed: shedder.allowed.load(Relaxed),
        refused,
        would_refuse,
        top_keys: tiers
            .map(|tier| KeyCount { key: tier.name.clone(), refused: tier.shed.load(Relaxed) })
            .collect(),
        needed_limit: shedder.suggestion.load(Relaxed).into(),
        ..LimitReport::default()
    }
}
