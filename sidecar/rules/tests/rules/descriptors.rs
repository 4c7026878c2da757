use crate::policy;

#[test]
fn the_most_specific_descriptor_of_equal_depth_wins() {
    let policy = policy(
        "envoy: {domain: d, unlimited: [{descriptor: [{key: user, value: admin}]}]}, limits: [
          {name: any, descriptor: [{key: user}], limit: 1, per: 1s},
          {name: any-daily, descriptor: [{key: user}], limit: 1, per: 1d},
          {name: bots, descriptor: [{key: user, prefix: bot-}], limit: 1, per: 1s},
          {name: ann, descriptor: [{key: user, value: ann}], limit: 1, per: 1s},
          {name: trial, descriptor: [{key: user, value: bob}], limit: 1, per: 1s, mode: DryRun},
          {name: deep, descriptor: [{key: user}, {key: path}], limit: 1, per: 1s}]",
    );
    for (sent, expected) in [
        (&[("user", "zoe")][..], &["any", "any-daily"][..]),
        (&[("user", "bot-1")], &["bots"]),
        (&[("user", "ann")], &["ann"]),
        (&[("user", "bob")], &["any", "any-daily", "trial"]),
        (&[("user", "admin")], &[]),
        (&[("user", "ann"), ("path", "/")], &["deep"]),
        (&[("path", "/"), ("user", "ann")], &[]),
    ] {
        let names: Vec<_> = policy
            .cover(sent)
            .limits
            .iter()
            .map(|(position, _)| &policy.rules[*position].limit.name)
            .collect();
        assert_eq!(names, expected, "{sent:?}");
    }
}

#[test]
fn entries_without_a_value_form_the_key() {
    let policy = policy(
        "envoy: {domain: d}, limits: [{name: a, limit: 1, per: 1s,
          descriptor: [{key: kind, value: x}, {key: path, prefix: /a, shared: true}, {key: user}]}]",
    );
    let bucket =
        |path, user| policy.cover(&[("kind", "x"), ("path", path), ("user", user)]).limits[0].1;
    assert_eq!(bucket("/a/1", "ann"), bucket("/a/2", "ann"));
    assert_eq!(bucket("/a/1", "ann"), policy.rules[0].bucket_of(&["ann".into()]));
    assert_ne!(bucket("/a/1", "ann"), bucket("/a/1", "bob"));
}
