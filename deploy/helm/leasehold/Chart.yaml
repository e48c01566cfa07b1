apiVersion: v2
name: leasehold
description: Runs jobs from RabbitMQ under leased read/write locks in Redis
type: application
version: 0.2.0
appVersion: "0.2.0"
keywords: [rabbitmq, redis, worker, lock]
