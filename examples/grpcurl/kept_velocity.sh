#!/bin/sh
# Two momentum steps, between which the server keeps the velocity. Usage: kept_velocity.sh [ADDRESS]
# A step may have applied even if its call fails, so each has a step_id that makes a retry idempotent.
set -e
address=${1:-127.0.0.1:50051}
call() { grpcurl -plaintext -d "$2" "$address" "optstep.v1.OptimizerService/$1"; }

call MomentumStep '{
  "session_id": "grpcurl-example", "create_if_missing": true, "ttl": 3600, "lr": 0.1, "decimals": 3,
  "guard": {"step_id": "step-1-'$$'"},
  "parameters": [{"name": "w", "values": [1.0, 2.0]}],
  "gradients": [{"name": "w", "values": [1.0, -1.0]}]
}'
call MomentumStep '{
  "session_id": "grpcurl-example", "lr": 0.1, "decimals": 3,
  "guard": {"step_id": "step-2-'$$'"},
  "parameters": [{"name": "w", "values": [0.9, 2.1]}],
  "gradients": [{"name": "w", "values": [1.0, -1.0]}]
}'
call DeleteSession '{"session_id": "grpcurl-example"}' >/dev/null
