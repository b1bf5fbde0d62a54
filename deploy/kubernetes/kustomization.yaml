# docs/deployment.md says what to do before: kubectl apply --kustomize deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - gateway.yaml
  - engines.yaml
  - redis.yaml
images:
  - name: warmgate
    newName: registry.example.com/warmgate
    newTag: 0.1.0
