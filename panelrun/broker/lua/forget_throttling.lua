-- Drop the hold and the pace that 429s have taught for these models. Declared and announced limits stay.
for _, key in ipairs(request.scopes) do
  local scope = scope_of(key)
  scope.learner, scope.free.learnt = nil, nil
end
save_scopes()
