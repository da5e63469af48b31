# A cluster that grows to 8 GPU workers and shrinks to none. It needs KubeRay 1.5.1 or later, which makes its token.
# Replace the image with your build of the Dockerfile. docs/clusters.md has the commands.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: snapsde-runs
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 50Gi}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: snapsde
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token}
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
  headGroupSpec:
    # The head runs the driver and no trial. Jobs reach it only by kubectl.
    rayStartParams: {num-cpus: "0", dashboard-host: 127.0.0.1, disable-usage-stats: "true"}
    template:
      spec:
        securityContext: {runAsNonRoot: true, fsGroup: 1000}
        containers:
          - name: head
            image: registry.example.org/snapsde:0.1.0
            env:
              - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "15"}
            resources:
              limits: {cpu: "2", memory: 8Gi}
            volumeMounts:
              - {name: runs, mountPath: /runs}
        volumes:
          - name: runs
            persistentVolumeClaim: {claimName: snapsde-runs}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          securityContext: {runAsNonRoot: true}
          containers:
            - name: worker
              image: registry.example.org/snapsde:0.1.0
              resources:
                limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
