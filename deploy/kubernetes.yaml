# One run on two pods of eight GPUs each. It needs Kubernetes 1.33, the image of deploy/Dockerfile,
# and a ReadWriteMany claim that holds job.toml and the data:
#
#     kubectl create secret generic shardwright --from-literal=token="$(openssl rand -hex 16)"
#     kubectl apply -f deploy/kubernetes.yaml

# Gives each pod a name. The coordinator is shardwright-0.shardwright.
apiVersion: v1
kind: Service
metadata:
  name: shardwright
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: shardwright
  ports:
    - {name: control, port: 7070}
    - {name: metrics, port: 9464}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: shardwright
spec:
  completionMode: Indexed
  # These two and SHARDWRIGHT_TASKS are the number of pods.
  completions: 2
  parallelism: 2
  # When a pod fails, the others exit too, and all come back and resume, after a growing pause. No
  # status ends the Job at once: even 2, for bad input, may be a mount that is not there yet.
  backoffLimitPerIndex: 20
  # The run needs every pod, so it is over when one has used up those tries.
  maxFailedIndexes: 0
  podFailurePolicy:
    rules:
      # These use up no try: a pod that was evicted or lost its node, and one that saved on a signal.
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: Ignore
        onExitCodes: {operator: In, values: [75]}
  template:
    spec:
      subdomain: shardwright
      restartPolicy: Never
      # For a step and a save.
      terminationGracePeriodSeconds: 300
      containers:
        - name: train
          image: shardwright
          workingDir: /data
          # After `shardwright stop` every pod exits with 0, which completes the Job.
          args: [train, --config, job.toml, --resume, --device, cuda, --devices, "16",
                 --stop-status, "0", --port, "7070", --metrics-port, "9464"]
          env:
            - {name: SHARDWRIGHT_TASKS, value: "2"}
            - name: SHARDWRIGHT_LAUNCH
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
            - name: SHARDWRIGHT_TOKEN
              valueFrom:
                secretKeyRef: {name: shardwright, key: token}
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: shardwright}
        # NCCL needs more than a container's 64 MiB.
        - name: shared-memory
          emptyDir: {medium: Memory}
