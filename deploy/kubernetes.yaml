# Servers of the model in the claim `models`. The secret `clickleaf` holds their token.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: clickleaf
spec:
  replicas: 2
  selector:
    matchLabels: {app: clickleaf}
  template:
    metadata:
      labels: {app: clickleaf}
    spec:
      containers:
        - name: server
          image: clickleaf
          args: [serve, /models/model.clickleaf, --host, 0.0.0.0, --workers, "2"]
          ports:
            - {name: http, containerPort: 8000}
          env:
            - name: CLICKLEAF_TOKEN
              valueFrom:
                secretKeyRef: {name: clickleaf, key: token}
          resources:
            requests: {cpu: "2", memory: 2Gi}
          securityContext: {readOnlyRootFilesystem: true, runAsNonRoot: true, allowPrivilegeEscalation: false}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: temporary, mountPath: /tmp}
          startupProbe:  # long enough to compile, on a processor that the image was not built on
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 2
            failureThreshold: 90
          readinessProbe:
            httpGet: {path: /health/ready, port: http}
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            timeoutSeconds: 5
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models, readOnly: true}
        - name: temporary
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: clickleaf
spec:
  selector: {app: clickleaf}
  ports:
    - {name: http, port: 8000}
