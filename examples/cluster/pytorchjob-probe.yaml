# Measures the links between two pods: kubectl apply -f pytorchjob-probe.yaml; kubectl logs -f probe-master-0
# Checked only by starting ranks with the variables that this sets, never on a Kubernetes cluster.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: probe
spec:
  nprocPerNode: "1"  # as in the training job
  pytorchReplicaSpecs:
    Master: &replica
      replicas: 1
      restartPolicy: Never
      template:
        spec:
          containers:
            - name: pytorch
              image: YOUR_IMAGE  # the training job's, since its libraries choose the transport
              command: [torchrun, -m, scaleguard, probe]
              env:
                - name: POD_NAME
                  valueFrom: {fieldRef: {fieldPath: metadata.name}}
                - name: NODE_NAME
                  valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
              resources:
                limits: {nvidia.com/gpu: 1}
    Worker:
      <<: *replica
      replicas: 1
