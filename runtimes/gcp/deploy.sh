#!/usr/bin/env bash
# Deploy the example as a Cloud Run function behind Pub/Sub and Cloud Scheduler.
# usage: PROJECT=my-project EMIT_TO_SECRET=my-secret runtimes/gcp/deploy.sh
set -euo pipefail
: "${PROJECT:?set PROJECT to a Google Cloud project id}"
: "${EMIT_TO_SECRET:?set EMIT_TO_SECRET to a Secret Manager entry with the URL for ctx.emit}"
region=${REGION:-europe-west1}
export CLOUDSDK_CORE_PROJECT=$PROJECT
source=$("$(dirname "$0")/../stage.sh" gcp)
runtime=orders-runtime@$PROJECT.iam.gserviceaccount.com
caller=orders-caller@$PROJECT.iam.gserviceaccount.com
number=$(gcloud projects describe "$PROJECT" --format='value(projectNumber)')
pubsub=serviceAccount:service-$number@gcp-sa-pubsub.iam.gserviceaccount.com

for account in "$runtime" "$caller"; do
  gcloud iam service-accounts describe "$account" >/dev/null 2>&1 ||
    gcloud iam service-accounts create "${account%%@*}"
done
gcloud secrets add-iam-policy-binding "$EMIT_TO_SECRET" \
  --member="serviceAccount:$runtime" --role=roles/secretmanager.secretAccessor

# Cloud Run's IAM lets only the caller's account in; the function itself checks nothing.
gcloud functions deploy orders --gen2 --region="$region" --runtime=python313 \
  --source="$source" --entry-point=main --trigger-http --no-allow-unauthenticated \
  --service-account="$runtime" --timeout=60s --set-env-vars=EVENTSOURCE_FN_TIMEOUT=60 \
  --set-secrets="EVENTSOURCE_FN_EMIT_TO=$EMIT_TO_SECRET:latest"
gcloud functions add-invoker-policy-binding orders --region="$region" \
  --member="serviceAccount:$caller"
url=$(gcloud functions describe orders --region="$region" --format='value(serviceConfig.uri)')

# The rest is made once; later runs only deploy the code.
gcloud scheduler jobs describe release-stock --location="$region" >/dev/null 2>&1 && exit

for topic in orders orders-dlq; do
  gcloud pubsub topics describe "$topic" >/dev/null 2>&1 || gcloud pubsub topics create "$topic"
done
# A topic with no subscription drops what it is sent.
gcloud pubsub subscriptions describe orders-dlq >/dev/null 2>&1 ||
  gcloud pubsub subscriptions create orders-dlq --topic=orders-dlq \
    --expiration-period=never --message-retention-duration=7d
gcloud iam service-accounts add-iam-policy-binding "$caller" \
  --member="$pubsub" --role=roles/iam.serviceAccountTokenCreator
gcloud pubsub topics add-iam-policy-binding orders-dlq \
  --member="$pubsub" --role=roles/pubsub.publisher
gcloud pubsub subscriptions describe orders >/dev/null 2>&1 ||
  gcloud pubsub subscriptions create orders --topic=orders \
    --push-endpoint="$url" --push-auth-service-account="$caller" \
    --ack-deadline=70 --min-retry-delay=10s --max-retry-delay=600s --expiration-period=never \
    --dead-letter-topic=orders-dlq --max-delivery-attempts=8
gcloud pubsub subscriptions add-iam-policy-binding orders \
  --member="$pubsub" --role=roles/pubsub.subscriber

# Through the topic, a tick gets its retries and its dead letter; an HTTP target has no DLQ.
gcloud scheduler jobs create pubsub release-stock --location="$region" \
  --schedule='30 3 * * *' --time-zone=Europe/Berlin --max-retry-attempts=5 --topic=orders \
  --message-body='{"event_type": "eventsource_fn.Tick", "job": "release_stock"}'
