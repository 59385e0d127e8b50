# Measures the links between two pods: kubectl apply -f trainjob-probe.yaml; then read the log of pod probe-node-0-0-*
# Checked only by starting ranks with the variables that this sets, never on a Kubernetes cluster.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: probe
spec:
  runtimeRef:
    name: torch-distributed
  trainer:
    image: YOUR_IMAGE  # the training job's, since its libraries choose the transport
    command: [scaleguard, probe]  # one rank in each pod; for one on each GPU, [torchrun, -m, scaleguard, probe]
    numNodes: 2
    resourcesPerNode:
      limits: {nvidia.com/gpu: 1}
    env:
      - name: POD_NAME
        valueFrom: {fieldRef: {fieldPath: metadata.name}}
      - name: NODE_NAME
        valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
