#!/bin/sh
# One stateless momentum step. Usage: momentum.sh [ADDRESS]
exec grpcurl -plaintext -d '{
  "parameters": [{"values": [1.0]}],
  "gradients": [{"values": [0.1]}],
  "velocities": [{"values": [0.1]}],
  "decimals": 3
}' "${1:-127.0.0.1:50051}" optstep.v1.OptimizerService/MomentumStep
