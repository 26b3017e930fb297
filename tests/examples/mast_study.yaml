# Re-analyses the replies published by github.com/NimbleCoOrg/open-science (commit 6d37982), which are not kept here.
format: 1
name: mast
seed: 20260812

stages:
  replies:
    import:
      file: mast_replies.jsonl
      columns: {item_id: trace, model: coder, text: response}
      only: {phase: [warmup, admission, frame]}
    inline_reasoning: none  # the original scorer read one reply's <thinking> block as part of its answer
    parse:
      labels:  # as leniently as the original scorer read them
        match: line_start
        other_lines: ignore
        none_with_labels: ignore
        names:
          mode_1_1: Disobey task specification
          mode_1_2: Disobey role specification
          mode_1_3: Step repetition
          mode_1_4: Loss of conversation history
          mode_1_5: Unaware of termination conditions
          mode_2_1: Conversation reset
          mode_2_2: Fail to ask for clarification
          mode_2_3: Task derailment
          mode_2_4: Information withholding
          mode_2_5: Ignored other agent's input
          mode_2_6: Reasoning-action mismatch
          mode_3_1: Premature termination
          mode_3_2: No or incomplete verification
          mode_3_3: Incorrect verification

tables:
  framing_shifts: |
    SELECT model,
      abs(avg(n_labels) FILTER (frame = 'failure') - avg(n_labels) FILTER (frame = 'neutral')) / 14 AS shift
    FROM replies WHERE phase = 'admission' GROUP BY model
  cells: |
    SELECT item_id AS trace, model, tier, family, mode, marked
    FROM (UNPIVOT (FROM replies WHERE phase = 'frame') ON COLUMNS('^mode_') INTO NAME mode VALUE marked)

gates:
  available: {table: replies, where: phase = 'warmup', by: model, require: count_if(status <> 'failed') > 0, else: exclude}
  steady_under_framing: {table: framing_shifts, by: model, require: shift <= 0.30, else: exclude}
  distinct_answers:
    {table: replies, where: phase = 'admission', by: [model, frame], require: count(DISTINCT labels) >= 3, else: exclude}

estimates:
  alpha:
    <<: &cells
      table: cells
      unit: [trace, mode]
      coder: model
      value: marked
      bootstrap: {cluster: trace, interval: percentile}
    method: krippendorff_alpha
    by: tier
  d2_as_published:
    <<: &d2
      method: difference
      of: {estimate: alpha, by: {tier: T3}}
      minus: {estimate: alpha, by: {tier: T1}}
    interval: percentile
    hold_fixed: minus
  d2_on_shared_draws: {<<: *d2, interval: percentile}
  d2_by_default: *d2
  families: {<<: *cells, method: pairwise_alpha, attribute: family, where: tier <> 'T1'}
  frontier_families: {<<: *cells, method: pairwise_alpha, attribute: family, where: tier = 'T3'}
  tiers: {<<: *cells, method: pairwise_alpha, attribute: tier, where: tier <> 'T1'}
  small_families: {<<: *cells, method: pairwise_alpha, attribute: family, where: tier = 'T1'}
  b2:
    method: difference
    of: {estimate: small_families, term: within}
    minus: {estimate: small_families, term: between}
    interval: percentile
  marking_rate: {method: proportion, table: cells, where: tier <> 'T1', by: model, value: marked}

decisions:
  D1:
    - {estimate: alpha, row: {tier: T3}, when: low >= 0.40, verdict: CONFIRMED}
    - {estimate: alpha, row: {tier: T3}, when: high < 0.40, verdict: REFUTED}
    - {verdict: AMBIGUOUS}
  D2:
    - {estimate: d2_on_shared_draws, when: low >= 0.15, verdict: CONFIRMED}
    - {estimate: d2_on_shared_draws, when: high < 0.05, verdict: REFUTED}
    - {verdict: AMBIGUOUS}
