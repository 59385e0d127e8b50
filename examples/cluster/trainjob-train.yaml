# Trains on two pods with Kubeflow Trainer 2: kubectl apply -f trainjob-train.yaml; then read the log of pod digits-node-0-0-*
# Checked only by starting ranks with the variables that this sets, never on a Kubernetes cluster.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: digits
spec:
  runtimeRef:
    name: torch-distributed
  trainer:
    image: YOUR_IMAGE  # with ScaleGuard and the script
    # A TrainJob sets only the PET_* variables, which torchrun reads. Under plain python each pod trains alone.
    command: [torchrun, examples/ignite_digits.py]
    numNodes: 2
    numProcPerNode: 1  # one for each GPU of a pod
    resourcesPerNode:
      limits: {nvidia.com/gpu: 1}
    env:
      # These two let a finding name the pod and the machine under it.
      - name: POD_NAME
        valueFrom: {fieldRef: {fieldPath: metadata.name}}
      - name: NODE_NAME
        valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
      # The run folder outlives the first pod only if your runtime mounts a volume here.
      - name: SCALEGUARD_OUTPUT_DIR
        value: /runs
