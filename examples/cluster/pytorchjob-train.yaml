# Trains on two pods: kubectl apply -f pytorchjob-train.yaml; kubectl logs -f digits-master-0
# Checked only by starting ranks with the variables that this sets, never on a Kubernetes cluster.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: digits
spec:
  nprocPerNode: "1"  # one for each GPU of a pod. "auto" may count the whole machine's cores
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: OnFailure
      template:
        spec:
          containers:
            - &container
              name: pytorch
              image: YOUR_IMAGE  # with ScaleGuard and the script
              command: [torchrun, examples/ignite_digits.py]
              env:
                # These two let a finding say "digits-worker-0 on gpu-node-7".
                - name: POD_NAME
                  valueFrom: {fieldRef: {fieldPath: metadata.name}}
                - name: NODE_NAME
                  valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
                - name: SCALEGUARD_OUTPUT_DIR
                  value: /runs
              resources:
                limits: {nvidia.com/gpu: 1}
              volumeMounts:
                - {name: runs, mountPath: /runs}
          volumes:
            # Only rank 0 writes, so only the master needs a disk that outlives its pod.
            - {name: runs, persistentVolumeClaim: {claimName: scaleguard-runs}}
    Worker:
      replicas: 1
      restartPolicy: OnFailure
      template:
        spec:
          containers:
            - *container
          volumes:
            - {name: runs, emptyDir: {}}
