apiVersion: batch/v1
kind: CronJob
metadata:
  name: release-stock
spec:
  schedule: "30 3 * * *"
  timeZone: Europe/Berlin
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 3
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: release-stock
              image: orders
              command: [eventsource-fn, invoke, examples/orders.py, --job, release_stock]
