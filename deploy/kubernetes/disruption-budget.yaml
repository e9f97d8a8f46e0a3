# Training pauses while any shard is unavailable, but a budget of 0 would block every node drain.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: optstep
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: optstep
