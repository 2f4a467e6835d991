# One run on a cluster of its own, of two machines with eight GPUs each.
# It needs the service account and the two secrets that docs/deploy.md makes.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: opledger-train
spec:
  entrypoint: >-
    opledger run --ledger s3://example-bucket/ledger --nnodes 2 --nproc-per-node gpu
    --join-timeout 10m --max-restarts 3 --audit-every 10m -m opledger.demo.train
  shutdownAfterJobFinishes: true
  # Long enough for Prometheus to scrape how the run ended.
  ttlSecondsAfterFinished: 120
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
      secretName: ray-token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        num-gpus: "0"
      template:
        spec:
          serviceAccountName: opledger
          securityContext: &pod
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray-head
              image: &image registry.example.com/opledger:latest
              securityContext: &container
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              env:
                # A path. Only the head has the key, and no rank runs there.
                - {name: OPLEDGER_IDENTITY, value: /var/run/opledger/identity.pem}
                - &spooling {name: OPLEDGER_SPOOL, value: /var/spool/opledger}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: metrics, containerPort: 8080}
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {memory: 16Gi}
              volumeMounts:
                - {name: identity, mountPath: /var/run/opledger, readOnly: true}
                - &mount {name: spool, mountPath: /var/spool/opledger}
          volumes:
            - name: identity
              secret: {secretName: opledger-identity, defaultMode: 0440}
            # Sealed files wait here through an outage, and through a restart of the container.
            - &spool {name: spool, emptyDir: {}}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: opledger
            securityContext: *pod
            volumes: [*spool]
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: *image
                env: [*spooling]
                volumeMounts: [*mount]
                securityContext: *container
                ports:
                  - {name: metrics, containerPort: 8080}
                resources:
                  requests: {cpu: "64", memory: 512Gi, nvidia.com/gpu: 8}
                  limits: {memory: 512Gi, nvidia.com/gpu: 8}
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: *pod
      containers:
        - name: submitter
          image: *image
          securityContext: *container
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 1Gi}
