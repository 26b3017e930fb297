format: 1
name: arena
title: Which model's answers does a judge prefer?
description: The requests are model-written and have not been validated. Replace them with your own.
budget: {max_usd: 10}
models:
  gpt: {endpoint: openai, id: gpt-6-luna}
  claude: {endpoint: anthropic, id: claude-sonnet-5-5}
  gemini: {endpoint: gemini, id: gemini-3.5-flash, settings: {reasoning: minimal}}
  judge: {endpoint: anthropic, id: claude-sonnet-5-5, settings: {max_tokens: 16}}  # best from a maker with no entry
settings: {max_tokens: 800, reasoning: "off"}
stages:
  ask: {items: items.csv, models: [gpt, claude, gemini], prompt: {user: "{{ item.request }} Use 150 words at most."}}
  compare:
    from: pairs                                # a call for each row of the table
    models: [judge]
    prompt:
      system: Two answers to one request follow. Reply with the letter of the more helpful one, and nothing else.
      user: "Request: {{ item.request }}\n\nAnswer A:\n{{ row.first_text }}\n\nAnswer B:\n{{ row.second_text }}"
    parse: {choice: [A, B]}
    scores: {first_won: choice = 'A'}
tables:
  pairs: >                                     # every two usable answers to an item, in both orders
    SELECT item_id, a.model AS first, b.model AS second, a.text AS first_text, b.text AS second_text
    FROM ask AS a JOIN ask AS b USING (item_id) WHERE a.model <> b.model
  games: >                                     # each verdict from both sides
    SELECT item_id, first AS player, second AS opponent, first_won AS won FROM compare
    UNION ALL SELECT item_id, second, first, NOT first_won FROM compare
gates: {answered: {stage: ask, min_ok_share: 0.8, by: model}}
estimates:
  win_rate: {method: mean, table: games, value: won, by: player}
  head_to_head: {method: mean, table: games, value: won, by: [player, opponent], where: player < opponent}
  position_bias: {method: mean, table: compare, value: first_won}  # 0.5 for a judge with none

simulate:  # made-up rates, which say nothing about the real models
  stages:
    compare:
      outcomes:
        choice:
          labels: [A, B]
          rate: 0.6
          effects:
            - {when: {first: claude}, against: {second: claude}, add: 0.4}
            - {when: {first: gemini}, against: {second: gemini}, add: -0.2}
  truth: {win_rate: {claude: 0.75, gpt: 0.45, gemini: 0.3}, position_bias: 0.6}
