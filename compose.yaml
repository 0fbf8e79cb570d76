# A broker and a database on loopback, for trying the samples:
#   docker compose up -d --wait
#   RABBITMQ_URL=amqp://localhost npm run demo
services:
  rabbitmq:
    image: rabbitmq:4.2-management
    ports:
      - 127.0.0.1:5672:5672
      - 127.0.0.1:15672:15672
    healthcheck:
      test: gosu rabbitmq rabbitmq-diagnostics -q check_port_connectivity
      interval: 3s
      retries: 20
  postgres:
    image: postgres:17
    environment:
      POSTGRES_PASSWORD: postgres
    ports:
      - 127.0.0.1:5432:5432
