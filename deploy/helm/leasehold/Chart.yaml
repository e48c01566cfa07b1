apiVersion: v2
name: leasehold
description: Runs jobs from RabbitMQ under leased read/write locks in Redis
type: application
version: 0.1.0
appVersion: "0.1.0"
keywords: [rabbitmq, redis, worker, lock]
