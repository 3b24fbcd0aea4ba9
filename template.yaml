# Written by `eventsource-fn generate`. Change the app or pyproject.toml, not this file.
AWSTemplateFormatVersion: "2010-09-09"
Transform: AWS::Serverless-2016-10-31
Description: orders on Lambda

Resources:
  # Partial responses are on in the variable and in each mapping: one alone loses events.
  OrdersFunction:
    Type: AWS::Serverless::Function
    Metadata:
      BuildMethod: makefile
      WorkingDirectory: .
      EventsourceFnApp: orders
    Properties:
      CodeUri: sam
      Handler: handler.handler
      Runtime: python3.14
      Architectures: [x86_64]
      MemorySize: 512
      Timeout: 30
      Environment:
        Variables:
          EVENTSOURCE_FN_PARTIAL_BATCH: sqs
          EVENTSOURCE_FN_DEAD_LETTERS: !Sub 'sqs://${OrdersDlq.QueueName}'
          EVENTSOURCE_FN_EMIT_TO: !Sub 'eventbridge://${OrdersBus}'
          EVENTSOURCE_FN_DEDUPE_STORE: !Sub 'dynamodb://${DedupeTable}'
      EventInvokeConfig:
        DestinationConfig:
          OnFailure:
            Type: SQS
            Destination: !GetAtt OrdersDlq.Arn
      Policies:
        - Statement:
            - Effect: Allow
              Action: ['sqs:GetQueueUrl', 'sqs:SendMessage']
              Resource: [!GetAtt OrdersDlq.Arn]
            - Effect: Allow
              Action: ['events:DescribeEventBus', 'events:PutEvents']
              Resource: [!GetAtt OrdersBus.Arn]
            - Effect: Allow
              Action:
                - dynamodb:BatchGetItem
                - dynamodb:BatchWriteItem
                - dynamodb:DeleteItem
                - dynamodb:PutItem
              Resource: [!GetAtt DedupeTable.Arn]
            - Effect: Allow
              Action:
                - sqs:ChangeMessageVisibility
                - sqs:DeleteMessage
                - sqs:GetQueueAttributes
                - sqs:ReceiveMessage
              Resource: [!GetAtt OrdersQueue.Arn]
      Events:
        ReleaseStock:
          Type: ScheduleV2
          Properties:
            OmitName: true
            ScheduleExpression: cron(30 3 * * ? *)
            ScheduleExpressionTimezone: Europe/Berlin
            Input: '{"event_type": "eventsource_fn.Tick", "job": "release_stock", "scheduled_at": "<aws.scheduler.scheduled-time>"}'
            DeadLetterConfig:
              Arn: !GetAtt OrdersDlq.Arn

  QueueMapping:
    Type: AWS::Lambda::EventSourceMapping
    Properties:
      FunctionName: !Ref OrdersFunction
      EventSourceArn: !GetAtt OrdersQueue.Arn
      BatchSize: 10
      FunctionResponseTypes: [ReportBatchItemFailures]

  # Visibility is six timeouts. The receive count is above the app's attempts, so that the function
  # writes the dead letter itself, with its cause, and can wait out an outage.
  OrdersQueue:
    Type: AWS::SQS::Queue
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      VisibilityTimeout: 180
      MessageRetentionPeriod: 604800
      RedrivePolicy:
        deadLetterTargetArn: !GetAtt OrdersDlq.Arn
        maxReceiveCount: 10

  # It keeps messages for longer than the queue, since their age carries over.
  OrdersDlq:
    Type: AWS::SQS::Queue
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      MessageRetentionPeriod: 1209600

  OrdersBus:
    Type: AWS::Events::EventBus
    Properties:
      Name: !Sub '${AWS::StackName}-orders'

  # It records which handlers have succeeded for a message that is partly done, so that a retry runs
  # only the others. The records of `dedupe` are here too.
  DedupeTable:
    Type: AWS::DynamoDB::Table
    Properties:
      BillingMode: PAY_PER_REQUEST
      AttributeDefinitions:
        - AttributeName: id
          AttributeType: S
      KeySchema:
        - AttributeName: id
          KeyType: HASH
      TimeToLiveSpecification:
        AttributeName: expires_at
        Enabled: true

  # The types that the app handles, those that it emits itself among them.
  BusRule:
    Type: AWS::Events::Rule
    Properties:
      EventBusName: !Ref OrdersBus
      EventPattern:
        detail-type: [OrderPlaced, order.paid]
      Targets:
        - Id: Queue
          Arn: !GetAtt OrdersQueue.Arn
          DeadLetterConfig:
            Arn: !GetAtt OrdersDlq.Arn

  SendersPolicy:
    Type: AWS::SQS::QueuePolicy
    Properties:
      Queues: [!Ref OrdersQueue, !Ref OrdersDlq]
      PolicyDocument:
        Version: '2012-10-17'
        Statement:
          - Effect: Allow
            Principal:
              Service: [events.amazonaws.com]
            Action: sqs:SendMessage
            Resource: '*'
            Condition:
              ArnEquals:
                aws:SourceArn: [!GetAtt BusRule.Arn]

  # Nobody hears of an alarm until someone subscribes to this, or `alarm-email` is set.
  AlarmTopic:
    Type: AWS::SNS::Topic

  DeadLettersAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: 'There are dead letters: see `eventsource-fn dlq list`.'
      Namespace: AWS/SQS
      MetricName: ApproximateNumberOfMessagesVisible
      Dimensions:
        - Name: QueueName
          Value: !GetAtt OrdersDlq.QueueName
      Statistic: Maximum
      Period: 60
      EvaluationPeriods: 1
      Threshold: 0
      ComparisonOperator: GreaterThanThreshold
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]

  BacklogAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: An event has waited for an hour, and expires after seven days.
      Namespace: AWS/SQS
      MetricName: ApproximateAgeOfOldestMessage
      Dimensions:
        - Name: QueueName
          Value: !GetAtt OrdersQueue.QueueName
      Statistic: Maximum
      Period: 60
      EvaluationPeriods: 1
      Threshold: 3600
      ComparisonOperator: GreaterThanThreshold
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]

  DestinationAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: Lambda could not write a failed event to its destination.
      Namespace: AWS/Lambda
      MetricName: DestinationDeliveryFailures
      Dimensions:
        - Name: FunctionName
          Value: !Ref OrdersFunction
      Statistic: Sum
      Period: 60
      EvaluationPeriods: 1
      Threshold: 0
      ComparisonOperator: GreaterThanThreshold
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]

Outputs:
  FunctionName:
    Value: !Ref OrdersFunction
  QueueName:
    Value: !GetAtt OrdersQueue.QueueName
  DlqName:
    Value: !GetAtt OrdersDlq.QueueName
  BusName:
    Value: !Ref OrdersBus
  DedupeName:
    Value: !Ref DedupeTable
