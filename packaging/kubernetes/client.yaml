# A program on any node, from an image that has no fargpu in it. The init container brings the client.
apiVersion: v1
kind: Pod
metadata:
  name: fargpu-client
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    fsGroup: 1000
    seccompProfile: {type: RuntimeDefault}
  initContainers:
    - name: fargpu
      image: fargpu:latest
      imagePullPolicy: IfNotPresent
      command: [cp, -RP, /usr/lib/fargpu/., /fargpu]
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: client, mountPath: /fargpu}
  containers:
    - name: program
      image: your-image:latest
      command: [/fargpu/bin/fargpu, run, --, python, train.py]
      env:
        - {name: FARGPU_SERVERS, value: gpu1}
        - {name: FARGPU_KEY_FILE, value: /etc/fargpu/keys/cluster.key}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: client, mountPath: /fargpu, readOnly: true}
        - {name: key, mountPath: /etc/fargpu/keys, readOnly: true}
  volumes:
    - name: client
      emptyDir: {}
    - name: key
      secret: {secretName: fargpu, defaultMode: 0440}
