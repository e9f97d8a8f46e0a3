apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: optstep
spec:
  serviceName: optstep
  replicas: 3
  podManagementPolicy: Parallel
  template:
    spec:
      automountServiceAccountToken: false
      # On shutdown, calls drain for up to 5 s, and then every session is written to disk.
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: optstep
      containers:
        - name: optstep
          image: optstep
          args: [serve]
          env:
            - { name: OPTSTEP_LISTEN, value: "0.0.0.0:50051" }
            - { name: OPTSTEP_HEALTH_LISTEN, value: "0.0.0.0:50052" }
            - { name: OPTSTEP_DATA_PORT, value: "50053" }
            - { name: OPTSTEP_DATA_DIR, value: /data }
            - { name: OPTSTEP_TLS_CERT, value: /secrets/tls.crt }
            - { name: OPTSTEP_TLS_KEY, value: /secrets/tls.key }
            - { name: OPTSTEP_TOKEN_FILE, value: /secrets/token }
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: health, containerPort: 50052 }
            - { name: data, containerPort: 50053 }
          # gRPC probes do not support TLS, so they use the health address. It listens after session recovery.
          startupProbe:
            grpc: { port: 50052 }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 900
          readinessProbe:
            grpc: { port: 50052 }
            timeoutSeconds: 5
          livenessProbe:
            grpc: { port: 50052 }
            timeoutSeconds: 10
            failureThreshold: 6
          # The server derives its thread count and memory limits from these values.
          resources:
            requests: { cpu: "2", memory: 4Gi }
            limits: { cpu: "2", memory: 4Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: secrets, mountPath: /secrets, readOnly: true }
      volumes:
        - name: secrets
          secret:
            secretName: optstep
            defaultMode: 0440
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 10Gi
