# Headless: each shard has different data, so clients address every pod and must not be load-balanced.
apiVersion: v1
kind: Service
metadata:
  name: optstep
spec:
  clusterIP: None
  # Clients retry automatically. Removing an unready pod's DNS record would cause negative caching.
  publishNotReadyAddresses: true
  ports:
    - name: grpc
      port: 50051
      targetPort: grpc
    - name: data
      port: 50053
      targetPort: data
