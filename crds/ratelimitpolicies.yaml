# Generated from the types in crds/src by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: ratelimitpolicies.headgate.dev
spec:
  group: headgate.dev
  names:
    categories:
    - headgate
    kind: RateLimitPolicy
    plural: ratelimitpolicies
    shortNames:
    - hrlp
    singular: ratelimitpolicy
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.mode
      name: Mode
      type: string
    - jsonPath: .status.conditions[?(@.type=="Accepted")].status
      name: Accepted
      type: string
    - jsonPath: .status.conditions[?(@.type=="Programmed")].status
      name: Programmed
      type: string
    - jsonPath: .status.sidecars
      name: Sidecars
      type: string
    - jsonPath: .status.refused
      name: Refused
      type: integer
    - jsonPath: .status.wouldRefuse
      name: Would-Refuse
      type: integer
    - jsonPath: .status.conditions[?(@.type=="Warning")].reason
      name: Warning
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Rate limits that the selected pods of one namespace share.
        properties:
          spec:
            description: What to limit, and by how much.
            properties:
              check:
                description: >-
                  Answers workers and ingresses that ask whether to go ahead, instead of limiting
                  calls into the pods.
                properties:
                  callers:
                    description: >-
                      Who may ask the shared service, beside the pods of the policy's own namespace.
                      Each entry needs a `namespace` or a `cidr`.
                    items:
                      description: The other end of the connection. All the parts that are given must hold.
                      properties:
                        cidr:
                          description: >-
                            The range that the connection comes from, for a caller that is no pod or is on
                            the host's network.
                          type: string
                        labels:
                          additionalProperties:
                            type: string
                          description: Labels that the calling pod has. Its owner chooses them.
                          type: object
                        namespace:
                          description: The calling pod's namespace, or `*` for any.
                          type: string
                        serviceAccount:
                          description: The name of the calling pod's service account.
                          type: string
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  forwardAuth:
                    description: |-
                      The ingress that calls the check. Limits then apply to the client's request, as the
                      ingress's forwarded headers describe it.
                    enum:
                    - Traefik
                    - Caddy
                    - Nginx
                    type: string
                  name:
                    description: |-
                      The check's name. The selected pods call `http://127.0.0.1:4740/_check/NAME`, and other
                      callers use the chart's shared service at `/_check/NAMESPACE/NAME`.
                    type: string
                required:
                - name
                type: object
                x-kubernetes-preserve-unknown-fields: true
              consumerSelector:
                description: |-
                  Selects RateLimitConsumers by label, in addition to `consumers`; `{}` is all of them. They
                  must be in the policy's namespace, or for a cluster policy in the operator's.
                properties:
                  matchExpressions:
                    description: Conditions on labels that must all hold.
                    items:
                      properties:
                        key:
                          description: The label's name.
                          type: string
                        operator:
                          description: How the label relates to `values`.
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          description: Required for `In` and `NotIn`.
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    description: Labels that must all be present with these values.
                    type: object
                type: object
                x-kubernetes-preserve-unknown-fields: true
              consumers:
                description: |-
                  Known API keys. A request carries its key as a bearer token, or in `x-api-key` or
                  `x-goog-api-key`. About 2,000 fit in a policy that is created with `kubectl apply`; for
                  more, use `consumerSelector`.
                items:
                  properties:
                    keySha256:
                      description: "The SHA-256 of each of the consumer's keys, in hex: `printf %s \"$KEY\" | sha256sum`."
                      items:
                        type: string
                      type: array
                    labels:
                      additionalProperties:
                        type: string
                      description: For `consumerLabel` keys and `consumerLabels` matches, such as a team or a plan.
                      type: object
                    name:
                      description: "The value of `{from: Consumer}`."
                      type: string
                  required:
                  - keySha256
                  - name
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              egress:
                description: Limits calls out of the pods, instead of calls into them.
                properties:
                  followHeaders:
                    description: "Also obey the provider's own remaining-quota headers. Default: false."
                    type: boolean
                  name:
                    description: The app calls `http://127.0.0.1:4740/NAME/...`.
                    type: string
                  retry:
                    description: "Retries failed calls. Default: none."
                    properties:
                      attempts:
                        description: "Tries in all, the first included, from 1 to 10. Default: 3."
                        format: uint8
                        maximum: 255.0
                        minimum: 0.0
                        type: integer
                      backoff:
                        description: "The longest first wait. It doubles with each try, and the wait is drawn at random below it. Default: 500ms."
                        type: string
                      maxBackoff:
                        description: "Where the doubling stops. Default: 5s."
                        type: string
                      statuses:
                        description: "The statuses that are retried. Default: 429, 503 and 529."
                        items:
                          format: uint16
                          maximum: 65535.0
                          minimum: 0.0
                          type: integer
                        type: array
                      timeout:
                        description: "No retry starts later than this after the call. Default: 60s."
                        type: string
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  targets:
                    description: |-
                      Tried in order; all must serve the same API. A policy with no targets adds its limits to the
                      policy that owns the name. At most 32.
                    items:
                      properties:
                        aws:
                          description: >-
                            Signs each call with AWS Signature Version 4, in place of the caller's
                            signature.
                          properties:
                            region:
                              description: The region to sign for, such as `us-east-1`.
                              type: string
                            secretRef:
                              description: "A Secret with `AWS_ACCESS_KEY_ID`, `AWS_SECRET_ACCESS_KEY` and perhaps `AWS_SESSION_TOKEN`. Default: the pod's web identity. The Secret, or else the pod, must name the URL's host in the annotation `headgate.dev/host`."
                              properties:
                                name:
                                  description: The Secret's name.
                                  type: string
                                namespace:
                                  description: The Secret's namespace. Only in a ClusterRateLimitPolicy, which requires it.
                                  type: string
                              required:
                              - name
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            service:
                              description: "The service to sign for. Default: `bedrock`."
                              type: string
                          required:
                          - region
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        caBundle:
                          description: >-
                            PEM certificates of a private CA, trusted for this target instead of the public
                            ones.
                          type: string
                        credential:
                          description: |-
                            Replaces the caller's credential. Without it, the caller's credential is sent only to the
                            first target's host.
                          properties:
                            header:
                              description: "The header that carries it. Default: `Authorization`."
                              type: string
                            prefix:
                              description: "Put before the value. Default: `\"Bearer \"` in `Authorization`, and nothing in other headers."
                              type: string
                            secretRef:
                              description: The Secret must carry the annotation `headgate.dev/host`, naming the URL's host.
                              properties:
                                key:
                                  description: The entry that holds the credential.
                                  type: string
                                name:
                                  description: The Secret's name.
                                  type: string
                                namespace:
                                  description: The Secret's namespace. Only in a ClusterRateLimitPolicy, which requires it.
                                  type: string
                              required:
                              - key
                              - name
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                          required:
                          - secretRef
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        models:
                          description: "The models that this target serves; each may end in `*`. Default: all."
                          items:
                            type: string
                          type: array
                        name:
                          description: Names the target in a limit's `targets`.
                          type: string
                        url:
                          description: The base URL, `https://` or `http://`.
                          type: string
                      required:
                      - name
                      - url
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                required:
                - name
                type: object
                x-kubernetes-preserve-unknown-fields: true
              envoy:
                description: >-
                  Makes the pods answer Envoy's rate limit calls on port 4743, instead of
                  limiting calls into them.
                properties:
                  callers:
                    description: "Who may give hits back with `is_negative_hits`. Each entry needs a `namespace` or a `cidr`. Default: nobody."
                    items:
                      description: The other end of the connection. All the parts that are given must hold.
                      properties:
                        cidr:
                          description: >-
                            The range that the connection comes from, for a caller that is no pod or is on
                            the host's network.
                          type: string
                        labels:
                          additionalProperties:
                            type: string
                          description: Labels that the calling pod has. Its owner chooses them.
                          type: object
                        namespace:
                          description: The calling pod's namespace, or `*` for any.
                          type: string
                        serviceAccount:
                          description: The name of the calling pod's service account.
                          type: string
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  domain:
                    description: The `domain` of Envoy's rate limit filter.
                    type: string
                  unlimited:
                    description: Descriptors that have no limit, and win over less specific ones that do.
                    items:
                      properties:
                        descriptor:
                          description: |-
                            The descriptor. It matches one from Envoy that has the same number of entries, in the same
                            order.
                          items:
                            properties:
                              key:
                                description: The entry's key.
                                type: string
                              prefix:
                                description: >-
                                  The start of the entry's value. Each value that fits has its own bucket. The
                                  longest prefix wins.
                                type: string
                              priority:
                                description: >-
                                  Among prefixes and wildcards that fit, the highest priority wins, before the
                                  longest. Default 0.
                                format: uint16
                                maximum: 65535.0
                                minimum: 0.0
                                type: integer
                              reveal:
                                description: Show the value in status and logs, instead of a fingerprint.
                                type: boolean
                              shared:
                                description: All values that fit share one bucket.
                                type: boolean
                              value:
                                description: |-
                                  The entry's exact value. It takes precedence over `prefix` and `wildcard`, and they over an
                                  entry with none of the three, which gives each value its own bucket.
                                type: string
                              wildcard:
                                description: |-
                                  The entry's value, with `*` for any text. For precedence it counts as a prefix whose length
                                  is its number of other characters.
                                type: string
                            required:
                            - key
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          type: array
                        replaces:
                          description: Limits that are skipped for a call that carries this descriptor.
                          items:
                            type: string
                          type: array
                      required:
                      - descriptor
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                required:
                - domain
                type: object
                x-kubernetes-preserve-unknown-fields: true
              jwt:
                description: How to verify bearer tokens. Claims count only from a verified token.
                properties:
                  audienceClaim:
                    description: >-
                      The claim that holds the audience. Default `aud`; Cognito's access tokens have
                      it in `client_id`.
                    type: string
                  audiences:
                    description: A token's audience must include one of these.
                    items:
                      type: string
                    type: array
                  issuer:
                    description: The `iss` that a token must carry.
                    type: string
                  jwks:
                    description: The public signing keys as a JWKS in JSON text, instead of `jwksUrl`.
                    type: string
                  jwksUrl:
                    description: "Where each sidecar fetches the signing keys: every 5 minutes, and on seeing an unknown key ID."
                    type: string
                required:
                - audiences
                - issuer
                type: object
                x-kubernetes-preserve-unknown-fields: true
              limits:
                description: >-
                  A request must pass every limit that matches it. All are charged, or none. At
                  most 256.
                items:
                  properties:
                    algorithm:
                      description: "Default: `FixedWindow`, on the calendar, for `Cost` and for periods of a day or more; otherwise `TokenBucket`. `GCRA` is the same as `TokenBucket`."
                      enum:
                      - TokenBucket
                      - GCRA
                      - LeakyBucket
                      - SlidingWindow
                      - SlidingLog
                      - FixedWindow
                      type: string
                    blockFor:
                      description: After a refusal, keep refusing that key this long. Retries do not extend it.
                      type: string
                    burst:
                      description: "The size of a token bucket, or the queue of a leaky one. Default: `limit`."
                      x-kubernetes-preserve-unknown-fields: true
                    chargeOn:
                      description: >-
                        Count only these replies. A request is charged first, and the charge is given
                        back for any other reply.
                      properties:
                        grpcCodes:
                          description: gRPC status codes that count, by number, such as 16 for UNAUTHENTICATED.
                          items:
                            format: uint8
                            maximum: 255.0
                            minimum: 0.0
                            type: integer
                          type: array
                        statuses:
                          description: HTTP statuses that count, such as 401.
                          items:
                            format: uint16
                            maximum: 65535.0
                            minimum: 0.0
                            type: integer
                          type: array
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    cost:
                      description: "The units that one request takes. Default: 1."
                      x-kubernetes-preserve-unknown-fields: true
                    descriptor:
                      description: |-
                        With `envoy`: the descriptor that this limit covers. It matches one from Envoy that has the
                        same number of entries, in the same order.
                      items:
                        properties:
                          key:
                            description: The entry's key.
                            type: string
                          prefix:
                            description: >-
                              The start of the entry's value. Each value that fits has its own bucket. The
                              longest prefix wins.
                            type: string
                          priority:
                            description: >-
                              Among prefixes and wildcards that fit, the highest priority wins, before the
                              longest. Default 0.
                            format: uint16
                            maximum: 65535.0
                            minimum: 0.0
                            type: integer
                          reveal:
                            description: Show the value in status and logs, instead of a fingerprint.
                            type: boolean
                          shared:
                            description: All values that fit share one bucket.
                            type: boolean
                          value:
                            description: |-
                              The entry's exact value. It takes precedence over `prefix` and `wildcard`, and they over an
                              entry with none of the three, which gives each value its own bucket.
                            type: string
                          wildcard:
                            description: |-
                              The entry's value, with `*` for any text. For precedence it counts as a prefix whose length
                              is its number of other characters.
                            type: string
                        required:
                        - key
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      type: array
                    except:
                      description: The limit skips requests that any entry fits.
                      items:
                        properties:
                          authenticated:
                            description: Whether the caller has a verified token or a known API key.
                            type: boolean
                          body:
                            description: >-
                              Conditions on the fields of a JSON body; all must hold. Each call of a JSON-RPC
                              batch is matched and charged on its own, and a body that cannot be read meets
                              the limit.
                            items:
                              properties:
                                exact:
                                  description: The whole value.
                                  type: string
                                name:
                                  description: The header, parameter, field or claim. Dots reach into a nested field or claim.
                                  type: string
                                prefix:
                                  description: The start of the value.
                                  type: string
                                present:
                                  description: Whether it is there at all.
                                  type: boolean
                                regex:
                                  description: >-
                                    A regular expression in RE2 style, found anywhere in the value. Anchor it with
                                    `^` and `$`.
                                  type: string
                              required:
                              - name
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            type: array
                          callers:
                            description: The calling pod fits any of these.
                            items:
                              description: The other end of the connection. All the parts that are given must hold.
                              properties:
                                cidr:
                                  description: >-
                                    The range that the connection comes from, for a caller that is no pod or is on
                                    the host's network.
                                  type: string
                                labels:
                                  additionalProperties:
                                    type: string
                                  description: Labels that the calling pod has. Its owner chooses them.
                                  type: object
                                namespace:
                                  description: The calling pod's namespace, or `*` for any.
                                  type: string
                                serviceAccount:
                                  description: The name of the calling pod's service account.
                                  type: string
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            type: array
                          clientCIDRs:
                            description: The client's address is in any of these ranges.
                            items:
                              type: string
                            type: array
                          consumerLabels:
                            additionalProperties:
                              type: string
                            description: The caller is a known consumer with all these labels.
                            type: object
                          headers:
                            description: Conditions on headers; all must hold.
                            items:
                              properties:
                                exact:
                                  description: The whole value.
                                  type: string
                                name:
                                  description: The header, parameter, field or claim. Dots reach into a nested field or claim.
                                  type: string
                                prefix:
                                  description: The start of the value.
                                  type: string
                                present:
                                  description: Whether it is there at all.
                                  type: boolean
                                regex:
                                  description: >-
                                    A regular expression in RE2 style, found anywhere in the value. Anchor it with
                                    `^` and `$`.
                                  type: string
                              required:
                              - name
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            type: array
                          host:
                            description: The host, without port, case or a trailing dot.
                            properties:
                              exact:
                                description: The whole value.
                                type: string
                              prefix:
                                description: The start of the value.
                                type: string
                              regex:
                                description: >-
                                  A regular expression in RE2 style, found anywhere in the value. Anchor it with
                                  `^` and `$`.
                                type: string
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          jwtClaims:
                            description: >-
                              Conditions on the claims of a verified token; all must hold. Any element of an
                              array claim may fit.
                            items:
                              properties:
                                exact:
                                  description: The whole value.
                                  type: string
                                name:
                                  description: The header, parameter, field or claim. Dots reach into a nested field or claim.
                                  type: string
                                prefix:
                                  description: The start of the value.
                                  type: string
                                present:
                                  description: Whether it is there at all.
                                  type: boolean
                                regex:
                                  description: >-
                                    A regular expression in RE2 style, found anywhere in the value. Anchor it with
                                    `^` and `$`.
                                  type: string
                              required:
                              - name
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            type: array
                          methods:
                            description: Any of these methods.
                            items:
                              type: string
                            type: array
                          model:
                            description: The model of an LLM call.
                            properties:
                              exact:
                                description: The whole value.
                                type: string
                              prefix:
                                description: The start of the value.
                                type: string
                              regex:
                                description: >-
                                  A regular expression in RE2 style, found anywhere in the value. Anchor it with
                                  `^` and `$`.
                                type: string
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          path:
                            description: >-
                              The path, without the query, compared without case. `prefix` matches whole
                              segments, and `exact` ignores a trailing slash.
                            properties:
                              exact:
                                description: The whole value.
                                type: string
                              prefix:
                                description: The start of the value.
                                type: string
                              regex:
                                description: >-
                                  A regular expression in RE2 style, found anywhere in the value. Anchor it with
                                  `^` and `$`.
                                type: string
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          query:
                            description: Conditions on query parameters; all must hold.
                            items:
                              properties:
                                exact:
                                  description: The whole value.
                                  type: string
                                name:
                                  description: The header, parameter, field or claim. Dots reach into a nested field or claim.
                                  type: string
                                prefix:
                                  description: The start of the value.
                                  type: string
                                present:
                                  description: Whether it is there at all.
                                  type: boolean
                                regex:
                                  description: >-
                                    A regular expression in RE2 style, found anywhere in the value. Anchor it with
                                    `^` and `$`.
                                  type: string
                              required:
                              - name
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            type: array
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      type: array
                    key:
                      description: "One bucket for each combination of these values. Default: one bucket for all. Requests that lack a source share a bucket."
                      items:
                        properties:
                          bodyField:
                            description: This field of a JSON or form body, lower-cased. Dots reach into nested JSON.
                            type: string
                          consumerLabel:
                            description: This label of the consumer. A known consumer without it skips the limit.
                            type: string
                          cookie:
                            description: The value of this cookie.
                            type: string
                          from:
                            description: >-
                              A property of the request. IPv6 clients are keyed by their /64. `Namespace`,
                              `ServiceAccount` and `Workload` are the calling pod's; an override writes the last
                              two as `namespace/name`. `Target` needs `egress`.
                            enum:
                            - ClientIP
                            - Path
                            - Method
                            - Host
                            - Consumer
                            - Model
                            - Namespace
                            - ServiceAccount
                            - Workload
                            - Target
                            type: string
                          header:
                            description: The value of this header.
                            type: string
                          jwtClaim:
                            description: This claim of a verified token. Dots reach into a nested claim.
                            type: string
                          orElse:
                            description: Another source, for requests that lack this one.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          podLabel:
                            description: This label of the calling pod.
                            type: string
                          query:
                            description: The value of this query parameter.
                            type: string
                          reveal:
                            description: |-
                              Show the value in status and logs. Otherwise header, query, cookie, body, claim and path
                              values appear only as fingerprints.
                            type: boolean
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      type: array
                    limit:
                      description: The amount allowed, such as `100`, `"2M"` or `"12.50"`. `0` refuses all.
                      x-kubernetes-preserve-unknown-fields: true
                    limitFrom:
                      description: Where a key's own amount comes from. A request without one gets `limit`.
                      properties:
                        consumerLabel:
                          description: A label of the consumer.
                          type: string
                        jwtClaim:
                          description: A claim of the verified token, such as `quota` or `plan.requests`.
                          type: string
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    match:
                      description: "The limit applies to requests that any entry fits. Default: all requests."
                      items:
                        properties:
                          authenticated:
                            description: Whether the caller has a verified token or a known API key.
                            type: boolean
                          body:
                            description: >-
                              Conditions on the fields of a JSON body; all must hold. Each call of a JSON-RPC
                              batch is matched and charged on its own, and a body that cannot be read meets
                              the limit.
                            items:
                              properties:
                                exact:
                                  description: The whole value.
                                  type: string
                                name:
                                  description: The header, parameter, field or claim. Dots reach into a nested field or claim.
                                  type: string
                                prefix:
                                  description: The start of the value.
                                  type: string
                                present:
                                  description: Whether it is there at all.
                                  type: boolean
                                regex:
                                  description: >-
                                    A regular expression in RE2 style, found anywhere in the value. Anchor it with
                                    `^` and `$`.
                                  type: string
                              required:
                              - name
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            type: array
                          callers:
                            description: The calling pod fits any of these.
                            items:
                              description: The other end of the connection. All the parts that are given must hold.
                              properties:
                                cidr:
                                  description: >-
                                    The range that the connection comes from, for a caller that is no pod or is on
                                    the host's network.
                                  type: string
                                labels:
                                  additionalProperties:
                                    type: string
                                  description: Labels that the calling pod has. Its owner chooses them.
                                  type: object
                                namespace:
                                  description: The calling pod's namespace, or `*` for any.
                                  type: string
                                serviceAccount:
                                  description: The name of the calling pod's service account.
                                  type: string
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            type: array
                          clientCIDRs:
                            description: The client's address is in any of these ranges.
                            items:
                              type: string
                            type: array
                          consumerLabels:
                            additionalProperties:
                              type: string
                            description: The caller is a known consumer with all these labels.
                            type: object
                          headers:
                            description: Conditions on headers; all must hold.
                            items:
                              properties:
                                exact:
                                  description: The whole value.
                                  type: string
                                name:
                                  description: The header, parameter, field or claim. Dots reach into a nested field or claim.
                                  type: string
                                prefix:
                                  description: The start of the value.
                                  type: string
                                present:
                                  description: Whether it is there at all.
                                  type: boolean
                                regex:
                                  description: >-
                                    A regular expression in RE2 style, found anywhere in the value. Anchor it with
                                    `^` and `$`.
                                  type: string
                              required:
                              - name
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            type: array
                          host:
                            description: The host, without port, case or a trailing dot.
                            properties:
                              exact:
                                description: The whole value.
                                type: string
                              prefix:
                                description: The start of the value.
                                type: string
                              regex:
                                description: >-
                                  A regular expression in RE2 style, found anywhere in the value. Anchor it with
                                  `^` and `$`.
                                type: string
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          jwtClaims:
                            description: >-
                              Conditions on the claims of a verified token; all must hold. Any element of an
                              array claim may fit.
                            items:
                              properties:
                                exact:
                                  description: The whole value.
                                  type: string
                                name:
                                  description: The header, parameter, field or claim. Dots reach into a nested field or claim.
                                  type: string
                                prefix:
                                  description: The start of the value.
                                  type: string
                                present:
                                  description: Whether it is there at all.
                                  type: boolean
                                regex:
                                  description: >-
                                    A regular expression in RE2 style, found anywhere in the value. Anchor it with
                                    `^` and `$`.
                                  type: string
                              required:
                              - name
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            type: array
                          methods:
                            description: Any of these methods.
                            items:
                              type: string
                            type: array
                          model:
                            description: The model of an LLM call.
                            properties:
                              exact:
                                description: The whole value.
                                type: string
                              prefix:
                                description: The start of the value.
                                type: string
                              regex:
                                description: >-
                                  A regular expression in RE2 style, found anywhere in the value. Anchor it with
                                  `^` and `$`.
                                type: string
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          path:
                            description: >-
                              The path, without the query, compared without case. `prefix` matches whole
                              segments, and `exact` ignores a trailing slash.
                            properties:
                              exact:
                                description: The whole value.
                                type: string
                              prefix:
                                description: The start of the value.
                                type: string
                              regex:
                                description: >-
                                  A regular expression in RE2 style, found anywhere in the value. Anchor it with
                                  `^` and `$`.
                                type: string
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          query:
                            description: Conditions on query parameters; all must hold.
                            items:
                              properties:
                                exact:
                                  description: The whole value.
                                  type: string
                                name:
                                  description: The header, parameter, field or claim. Dots reach into a nested field or claim.
                                  type: string
                                prefix:
                                  description: The start of the value.
                                  type: string
                                present:
                                  description: Whether it is there at all.
                                  type: boolean
                                regex:
                                  description: >-
                                    A regular expression in RE2 style, found anywhere in the value. Anchor it with
                                    `^` and `$`.
                                  type: string
                              required:
                              - name
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            type: array
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      type: array
                    maxDelay:
                      description: "Hold a request up to this long rather than refuse it. Default: 0, or a `LeakyBucket`'s drain time."
                      type: string
                    maxQueued:
                      description: "How many requests may wait, for each key and pod, and with `share` for each tenant and priority. Default: 100."
                      format: uint32
                      minimum: 0.0
                      type: integer
                    mode:
                      description: |-
                        `DryRun` only counts what this limit would refuse, while the policy's other limits are
                        enforced.
                      enum:
                      - Enforce
                      - DryRun
                      type: string
                    name:
                      description: |-
                        Unique in the policy. Usage is kept through edits while the name stays the same, but
                        changing `key`, `unit`, `algorithm` or `per` resets it.
                      type: string
                    notifyAtPercent:
                      description: >-
                        Raise an Event when a key has used each of these percentages of its amount,
                        once a period, such as `[80, 100]`. Needs a `per` of an hour or more.
                      items:
                        format: uint8
                        maximum: 255.0
                        minimum: 0.0
                        type: integer
                      type: array
                    overrides:
                      description: |-
                        Other amounts for particular keys. They take precedence over a consumer's own amount and
                        `limitFrom`. About 5,000 fit in a policy that is created with `kubectl apply`.
                      items:
                        properties:
                          burst:
                            description: "The bucket size for this key. Default: this override's `limit`."
                            x-kubernetes-preserve-unknown-fields: true
                          key:
                            description: >-
                              One value for each source of the limit's key, in order. A `ServiceAccount` or
                              `Workload` is written `namespace/name`.
                            items:
                              type: string
                            type: array
                          limit:
                            description: The amount allowed for this key.
                            x-kubernetes-preserve-unknown-fields: true
                        required:
                        - key
                        - limit
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      type: array
                    per:
                      description: "The period: `500ms`, `10s`, `1m`, `1h`, `1d`, `1w`, `1mo`, `1y`. Required except for `Concurrent`."
                      type: string
                    ramp:
                      description: How fast use may grow.
                      properties:
                        above:
                          description: >-
                            The amount, over the limit's own period, that is always allowed. The ramp
                            starts there.
                          x-kubernetes-preserve-unknown-fields: true
                        per:
                          description: The time over which use may grow by `percent`.
                          type: string
                        percent:
                          description: How much use may grow in each `per`, in percent.
                          format: uint32
                          minimum: 0.0
                          type: integer
                      required:
                      - above
                      - per
                      - percent
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    replaces:
                      description: "With `envoy`: limits that are skipped for a call that this one covers."
                      items:
                        type: string
                      type: array
                    response:
                      description: >-
                        What this limit's refusals look like, where that differs from the policy's
                        `response`.
                      properties:
                        addHeaders:
                          additionalProperties:
                            type: string
                          description: >-
                            Added to the policy's `response.addHeaders`, and in place of any with the same
                            name.
                          type: object
                        body:
                          description: In place of the policy's `response.body`.
                          type: string
                        contentType:
                          description: "The type of this `body`. Default: as for the policy's."
                          type: string
                        status:
                          description: In place of the policy's `response.status`.
                          format: uint16
                          maximum: 65535.0
                          minimum: 0.0
                          type: integer
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    scope:
                      description: "`Cluster` (the default) shares the limit among the pods. `Pod` gives each its own."
                      enum:
                      - Cluster
                      - Pod
                      type: string
                    share:
                      description: >-
                        Divides the limit among tenants, by priority and weight, when it has too little
                        room for all. For `TokenBucket`, and for `Concurrent` with `maxDelay`.
                      properties:
                        by:
                          description: >-
                            One tenant for each combination of these values. Requests that lack a source
                            are one tenant.
                          items:
                            properties:
                              bodyField:
                                description: This field of a JSON or form body, lower-cased. Dots reach into nested JSON.
                                type: string
                              consumerLabel:
                                description: This label of the consumer. A known consumer without it skips the limit.
                                type: string
                              cookie:
                                description: The value of this cookie.
                                type: string
                              from:
                                description: >-
                                  A property of the request. IPv6 clients are keyed by their /64. `Namespace`,
                                  `ServiceAccount` and `Workload` are the calling pod's; an override writes the last
                                  two as `namespace/name`. `Target` needs `egress`.
                                enum:
                                - ClientIP
                                - Path
                                - Method
                                - Host
                                - Consumer
                                - Model
                                - Namespace
                                - ServiceAccount
                                - Workload
                                - Target
                                type: string
                              header:
                                description: The value of this header.
                                type: string
                              jwtClaim:
                                description: This claim of a verified token. Dots reach into a nested claim.
                                type: string
                              orElse:
                                description: Another source, for requests that lack this one.
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                              podLabel:
                                description: This label of the calling pod.
                                type: string
                              query:
                                description: The value of this query parameter.
                                type: string
                              reveal:
                                description: |-
                                  Show the value in status and logs. Otherwise header, query, cookie, body, claim and path
                                  values appear only as fingerprints.
                                type: boolean
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          type: array
                        priorities:
                          description: >-
                            A request has the first priority that it matches, and goes ahead of all later
                            ones. Requests that match none come last. At most 8.
                          items:
                            properties:
                              match:
                                description: The priority is for requests that any entry fits.
                                items:
                                  properties:
                                    authenticated:
                                      description: Whether the caller has a verified token or a known API key.
                                      type: boolean
                                    body:
                                      description: >-
                                        Conditions on the fields of a JSON body; all must hold. Each call of a JSON-RPC
                                        batch is matched and charged on its own, and a body that cannot be read meets
                                        the limit.
                                      items:
                                        properties:
                                          exact:
                                            description: The whole value.
                                            type: string
                                          name:
                                            description: The header, parameter, field or claim. Dots reach into a nested field or claim.
                                            type: string
                                          prefix:
                                            description: The start of the value.
                                            type: string
                                          present:
                                            description: Whether it is there at all.
                                            type: boolean
                                          regex:
                                            description: >-
                                              A regular expression in RE2 style, found anywhere in the value. Anchor it with
                                              `^` and `$`.
                                            type: string
                                        required:
                                        - name
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                      type: array
                                    callers:
                                      description: The calling pod fits any of these.
                                      items:
                                        description: The other end of the connection. All the parts that are given must hold.
                                        properties:
                                          cidr:
                                            description: >-
                                              The range that the connection comes from, for a caller that is no pod or is on
                                              the host's network.
                                            type: string
                                          labels:
                                            additionalProperties:
                                              type: string
                                            description: Labels that the calling pod has. Its owner chooses them.
                                            type: object
                                          namespace:
                                            description: The calling pod's namespace, or `*` for any.
                                            type: string
                                          serviceAccount:
                                            description: The name of the calling pod's service account.
                                            type: string
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                      type: array
                                    clientCIDRs:
                                      description: The client's address is in any of these ranges.
                                      items:
                                        type: string
                                      type: array
                                    consumerLabels:
                                      additionalProperties:
                                        type: string
                                      description: The caller is a known consumer with all these labels.
                                      type: object
                                    headers:
                                      description: Conditions on headers; all must hold.
                                      items:
                                        properties:
                                          exact:
                                            description: The whole value.
                                            type: string
                                          name:
                                            description: The header, parameter, field or claim. Dots reach into a nested field or claim.
                                            type: string
                                          prefix:
                                            description: The start of the value.
                                            type: string
                                          present:
                                            description: Whether it is there at all.
                                            type: boolean
                                          regex:
                                            description: >-
                                              A regular expression in RE2 style, found anywhere in the value. Anchor it with
                                              `^` and `$`.
                                            type: string
                                        required:
                                        - name
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                      type: array
                                    host:
                                      description: The host, without port, case or a trailing dot.
                                      properties:
                                        exact:
                                          description: The whole value.
                                          type: string
                                        prefix:
                                          description: The start of the value.
                                          type: string
                                        regex:
                                          description: >-
                                            A regular expression in RE2 style, found anywhere in the value. Anchor it with
                                            `^` and `$`.
                                          type: string
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                    jwtClaims:
                                      description: >-
                                        Conditions on the claims of a verified token; all must hold. Any element of an
                                        array claim may fit.
                                      items:
                                        properties:
                                          exact:
                                            description: The whole value.
                                            type: string
                                          name:
                                            description: The header, parameter, field or claim. Dots reach into a nested field or claim.
                                            type: string
                                          prefix:
                                            description: The start of the value.
                                            type: string
                                          present:
                                            description: Whether it is there at all.
                                            type: boolean
                                          regex:
                                            description: >-
                                              A regular expression in RE2 style, found anywhere in the value. Anchor it with
                                              `^` and `$`.
                                            type: string
                                        required:
                                        - name
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                      type: array
                                    methods:
                                      description: Any of these methods.
                                      items:
                                        type: string
                                      type: array
                                    model:
                                      description: The model of an LLM call.
                                      properties:
                                        exact:
                                          description: The whole value.
                                          type: string
                                        prefix:
                                          description: The start of the value.
                                          type: string
                                        regex:
                                          description: >-
                                            A regular expression in RE2 style, found anywhere in the value. Anchor it with
                                            `^` and `$`.
                                          type: string
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                    path:
                                      description: >-
                                        The path, without the query, compared without case. `prefix` matches whole
                                        segments, and `exact` ignores a trailing slash.
                                      properties:
                                        exact:
                                          description: The whole value.
                                          type: string
                                        prefix:
                                          description: The start of the value.
                                          type: string
                                        regex:
                                          description: >-
                                            A regular expression in RE2 style, found anywhere in the value. Anchor it with
                                            `^` and `$`.
                                          type: string
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                    query:
                                      description: Conditions on query parameters; all must hold.
                                      items:
                                        properties:
                                          exact:
                                            description: The whole value.
                                            type: string
                                          name:
                                            description: The header, parameter, field or claim. Dots reach into a nested field or claim.
                                            type: string
                                          prefix:
                                            description: The start of the value.
                                            type: string
                                          present:
                                            description: Whether it is there at all.
                                            type: boolean
                                          regex:
                                            description: >-
                                              A regular expression in RE2 style, found anywhere in the value. Anchor it with
                                              `^` and `$`.
                                            type: string
                                        required:
                                        - name
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                      type: array
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                type: array
                              name:
                                description: Unique among the limit's priorities.
                                type: string
                            required:
                            - match
                            - name
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          type: array
                        weights:
                          description: Weights of particular tenants. Any other has 1. At most 10,000.
                          items:
                            properties:
                              key:
                                description: One value for each source of `by`, in order.
                                items:
                                  type: string
                                type: array
                              weight:
                                description: >-
                                  From 1 to 1,000,000. A tenant of weight 3 gets three times as much as one of
                                  weight 1.
                                format: uint32
                                minimum: 0.0
                                type: integer
                            required:
                            - key
                            - weight
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          type: array
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    sync:
                      description: |-
                        `Exact` (the default) asks the key's owner, which may be another pod, when a key is near its
                        limit. `Approximate` never waits for another pod, and a token bucket later repays any excess
                        that was admitted.
                      enum:
                      - Exact
                      - Approximate
                      type: string
                    targets:
                      description: "With `egress`: the targets that this limit covers. When it is spent they are skipped, and the next target is tried."
                      items:
                        type: string
                      type: array
                    timeZone:
                      description: |-
                        The time zone in which calendar windows begin, such as `Asia/Singapore`. Daylight saving is
                        followed. It needs a `per` of whole hours or months. Default: UTC.
                      type: string
                    unit:
                      description: "What is counted. Default: `Requests`. `Cost` needs `llm.prices`."
                      enum:
                      - Requests
                      - Concurrent
                      - Tokens
                      - InputTokens
                      - OutputTokens
                      - Cost
                      type: string
                    whenIsolated:
                      description: Overrides the policy's `whenIsolated`.
                      enum:
                      - Share
                      - Allow
                      - Deny
                      type: string
                  required:
                  - limit
                  - name
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              llm:
                description: How LLM calls are counted and priced.
                properties:
                  accounting:
                    description: "`Reserve` (the default) takes the input estimate plus the output cap, and settles afterwards. `Anthropic` charges output as it is produced. `OpenAI` takes the larger of cap and estimate, with no refund."
                    enum:
                    - Reserve
                    - Anthropic
                    - OpenAI
                    type: string
                  countCachedInput:
                    description: "Whether input read from the provider's cache counts toward token limits. Default: false."
                    type: boolean
                  defaultMaxOutput:
                    description: |-
                      The output tokens reserved for a call that sets no cap. Default: 1024, but at most about a
                      tenth of the limit.
                    format: uint32
                    minimum: 0.0
                    type: integer
                  marginPercent:
                    description: "Added to the input estimate, in percent. Default: 0."
                    format: uint32
                    minimum: 0.0
                    type: integer
                  onUnknown:
                    description: "What happens to an unpriced model, an unreadable generation request, or a batch in a file under a `Cost` limit. Default: `Deny`."
                    enum:
                    - Deny
                    - Allow
                    type: string
                  prices:
                    description: >-
                      Prices per million tokens, for `Cost` limits. A model may have several, for
                      service tiers and long contexts.
                    items:
                      properties:
                        aboveInputTokens:
                          description: >-
                            Makes this the model's price for calls with more input tokens than this, cached
                            ones included.
                          x-kubernetes-preserve-unknown-fields: true
                        audioInput:
                          description: "The price of a million input tokens of audio. Default: `input`."
                          x-kubernetes-preserve-unknown-fields: true
                        audioOutput:
                          description: "The price of a million output tokens of audio. Default: `output`."
                          x-kubernetes-preserve-unknown-fields: true
                        cacheWrite:
                          description: "The price of a million input tokens written to the cache. Default: `input`."
                          x-kubernetes-preserve-unknown-fields: true
                        cachedInput:
                          description: "The price of a million input tokens read from the cache. Default: `input`."
                          x-kubernetes-preserve-unknown-fields: true
                        fees:
                          description: "What is billed by the piece, on top of tokens. Default: the fees of the model's plain price, or none."
                          properties:
                            audioSecond:
                              description: For each second of audio transcribed.
                              x-kubernetes-preserve-unknown-fields: true
                            call:
                              description: For each call.
                              x-kubernetes-preserve-unknown-fields: true
                            codeRun:
                              description: For each run of the provider's code interpreter.
                              x-kubernetes-preserve-unknown-fields: true
                            image:
                              description: For each image made.
                              x-kubernetes-preserve-unknown-fields: true
                            page:
                              description: For each page of a document read.
                              x-kubernetes-preserve-unknown-fields: true
                            search:
                              description: For each web search or file search, and each of Cohere's search units.
                              x-kubernetes-preserve-unknown-fields: true
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        imageInput:
                          description: "The price of a million input tokens of images. Default: `input`."
                          x-kubernetes-preserve-unknown-fields: true
                        imageOutput:
                          description: "The price of a million output tokens of images. Default: `output`."
                          x-kubernetes-preserve-unknown-fields: true
                        input:
                          description: The price of a million input tokens.
                          x-kubernetes-preserve-unknown-fields: true
                        longCacheWrite:
                          description: "The price of a million input tokens written to a cache that lasts an hour or more. Default: twice `input`, or `cacheWrite` if that is more."
                          x-kubernetes-preserve-unknown-fields: true
                        model:
                          description: A model's name, or the start of one followed by `*`.
                          type: string
                        output:
                          description: "The price of a million output tokens. Default: 0, as for embeddings."
                          x-kubernetes-preserve-unknown-fields: true
                        serviceTier:
                          description: >-
                            Makes this the model's price in one service tier, such as `priority`, `fast`,
                            `flex` or `batch`.
                          type: string
                      required:
                      - input
                      - model
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  tokenizer:
                    description: >-
                      How a request's text is counted. `Auto` (the default) uses OpenAI's tokenizer
                      for its models and a fast estimate for others. `Fast` never loads a tokenizer.
                      `O200k`, `Cl100k` and `Qwen2` use that one for every model.
                    enum:
                    - Auto
                    - Fast
                    - O200k
                    - Cl100k
                    - Qwen2
                    type: string
                type: object
                x-kubernetes-preserve-unknown-fields: true
              mode:
                description: "`Enforce` (the default) refuses requests. `DryRun` only counts what would be refused, for every limit, so it is also the off switch."
                enum:
                - Enforce
                - DryRun
                type: string
              ports:
                description: "The inbound ports to limit, by number or container port name. Default: all captured ports."
                items:
                  x-kubernetes-int-or-string: true
                type: array
              response:
                description: What replies look like.
                properties:
                  addHeaders:
                    additionalProperties:
                      type: string
                    description: Up to 16 more headers for a refusal. Values are filled in as `body` is.
                    type: object
                  body:
                    description: "The body of a refusal, up to 8 KiB. `${reason}`, `${limit}` (its name), `${retryAfter}` and `${detail}` are filled in, escaped for the content type. Default: an RFC 9457 problem."
                    type: string
                  contentType:
                    description: "The type of `body`. Default: `application/json` if it starts with `{` or `[`, and otherwise `text/plain`."
                    type: string
                  corsOrigins:
                    description: |-
                      The origins whose pages may read a refusal of a request with cookies, such as
                      `https://shop.example`. Pages of any other origin can read a refusal only if they send no
                      cookies.
                    items:
                      type: string
                    type: array
                  headers:
                    description: |-
                      Which quota headers replies carry: `Standard` (the default: IETF `RateLimit` and
                      `RateLimit-Policy`), `Draft6` (`RateLimit-Limit` and so on), `Legacy` (`X-RateLimit-Limit`
                      and so on). `[]` is none. When several enforcing policies cover a request, the one that
                      lists the fewest styles is used.
                    items:
                      enum:
                      - Standard
                      - Draft6
                      - Legacy
                      type: string
                    type: array
                  status:
                    description: "The status of a refusal, from 400 to 599. Default: 429."
                    format: uint16
                    maximum: 65535.0
                    minimum: 0.0
                    type: integer
                type: object
                x-kubernetes-preserve-unknown-fields: true
              selector:
                description: The pods that share these limits. `{}` is every injected pod.
                properties:
                  matchExpressions:
                    description: Conditions on labels that must all hold.
                    items:
                      properties:
                        key:
                          description: The label's name.
                          type: string
                        operator:
                          description: How the label relates to `values`.
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          description: Required for `In` and `NotIn`.
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    description: Labels that must all be present with these values.
                    type: object
                type: object
                x-kubernetes-preserve-unknown-fields: true
              shedding:
                description: Refuses the least important requests with 503 when a pod is busy.
                properties:
                  maxInFlight:
                    description: >-
                      How many requests one pod serves at once, or `Auto` to learn that from the
                      app's latency.
                    x-kubernetes-int-or-string: true
                  tiers:
                    description: |-
                      The first tier that matches a request decides when it is shed. A request that matches no
                      tier is shed at 100%.
                    items:
                      properties:
                        match:
                          description: "The tier's requests: those that any entry fits. Default: all."
                          items:
                            properties:
                              authenticated:
                                description: Whether the caller has a verified token or a known API key.
                                type: boolean
                              body:
                                description: >-
                                  Conditions on the fields of a JSON body; all must hold. Each call of a JSON-RPC
                                  batch is matched and charged on its own, and a body that cannot be read meets
                                  the limit.
                                items:
                                  properties:
                                    exact:
                                      description: The whole value.
                                      type: string
                                    name:
                                      description: The header, parameter, field or claim. Dots reach into a nested field or claim.
                                      type: string
                                    prefix:
                                      description: The start of the value.
                                      type: string
                                    present:
                                      description: Whether it is there at all.
                                      type: boolean
                                    regex:
                                      description: >-
                                        A regular expression in RE2 style, found anywhere in the value. Anchor it with
                                        `^` and `$`.
                                      type: string
                                  required:
                                  - name
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                type: array
                              callers:
                                description: The calling pod fits any of these.
                                items:
                                  description: The other end of the connection. All the parts that are given must hold.
                                  properties:
                                    cidr:
                                      description: >-
                                        The range that the connection comes from, for a caller that is no pod or is on
                                        the host's network.
                                      type: string
                                    labels:
                                      additionalProperties:
                                        type: string
                                      description: Labels that the calling pod has. Its owner chooses them.
                                      type: object
                                    namespace:
                                      description: The calling pod's namespace, or `*` for any.
                                      type: string
                                    serviceAccount:
                                      description: The name of the calling pod's service account.
                                      type: string
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                type: array
                              clientCIDRs:
                                description: The client's address is in any of these ranges.
                                items:
                                  type: string
                                type: array
                              consumerLabels:
                                additionalProperties:
                                  type: string
                                description: The caller is a known consumer with all these labels.
                                type: object
                              headers:
                                description: Conditions on headers; all must hold.
                                items:
                                  properties:
                                    exact:
                                      description: The whole value.
                                      type: string
                                    name:
                                      description: The header, parameter, field or claim. Dots reach into a nested field or claim.
                                      type: string
                                    prefix:
                                      description: The start of the value.
                                      type: string
                                    present:
                                      description: Whether it is there at all.
                                      type: boolean
                                    regex:
                                      description: >-
                                        A regular expression in RE2 style, found anywhere in the value. Anchor it with
                                        `^` and `$`.
                                      type: string
                                  required:
                                  - name
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                type: array
                              host:
                                description: The host, without port, case or a trailing dot.
                                properties:
                                  exact:
                                    description: The whole value.
                                    type: string
                                  prefix:
                                    description: The start of the value.
                                    type: string
                                  regex:
                                    description: >-
                                      A regular expression in RE2 style, found anywhere in the value. Anchor it with
                                      `^` and `$`.
                                    type: string
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                              jwtClaims:
                                description: >-
                                  Conditions on the claims of a verified token; all must hold. Any element of an
                                  array claim may fit.
                                items:
                                  properties:
                                    exact:
                                      description: The whole value.
                                      type: string
                                    name:
                                      description: The header, parameter, field or claim. Dots reach into a nested field or claim.
                                      type: string
                                    prefix:
                                      description: The start of the value.
                                      type: string
                                    present:
                                      description: Whether it is there at all.
                                      type: boolean
                                    regex:
                                      description: >-
                                        A regular expression in RE2 style, found anywhere in the value. Anchor it with
                                        `^` and `$`.
                                      type: string
                                  required:
                                  - name
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                type: array
                              methods:
                                description: Any of these methods.
                                items:
                                  type: string
                                type: array
                              model:
                                description: The model of an LLM call.
                                properties:
                                  exact:
                                    description: The whole value.
                                    type: string
                                  prefix:
                                    description: The start of the value.
                                    type: string
                                  regex:
                                    description: >-
                                      A regular expression in RE2 style, found anywhere in the value. Anchor it with
                                      `^` and `$`.
                                    type: string
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                              path:
                                description: >-
                                  The path, without the query, compared without case. `prefix` matches whole
                                  segments, and `exact` ignores a trailing slash.
                                properties:
                                  exact:
                                    description: The whole value.
                                    type: string
                                  prefix:
                                    description: The start of the value.
                                    type: string
                                  regex:
                                    description: >-
                                      A regular expression in RE2 style, found anywhere in the value. Anchor it with
                                      `^` and `$`.
                                    type: string
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                              query:
                                description: Conditions on query parameters; all must hold.
                                items:
                                  properties:
                                    exact:
                                      description: The whole value.
                                      type: string
                                    name:
                                      description: The header, parameter, field or claim. Dots reach into a nested field or claim.
                                      type: string
                                    prefix:
                                      description: The start of the value.
                                      type: string
                                    present:
                                      description: Whether it is there at all.
                                      type: boolean
                                    regex:
                                      description: >-
                                        A regular expression in RE2 style, found anywhere in the value. Anchor it with
                                        `^` and `$`.
                                      type: string
                                  required:
                                  - name
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                type: array
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          type: array
                        name:
                          description: Names the tier in refusals.
                          type: string
                        shedAtPercent:
                          description: |-
                            Shed the tier's requests once the pod has this percentage of `maxInFlight` in flight, from 0
                            to 100. Under `Auto` it only ranks the tiers, and 0 is always shed.
                          format: uint8
                          maximum: 255.0
                          minimum: 0.0
                          type: integer
                      required:
                      - name
                      - shedAtPercent
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                required:
                - maxInFlight
                type: object
                x-kubernetes-preserve-unknown-fields: true
              trustedHops:
                description: >-
                  How many proxies stand between every client and the pod, for when their
                  addresses are not known. Not with `trustedProxies`.
                format: uint8
                maximum: 255.0
                minimum: 0.0
                type: integer
              trustedProxies:
                description: |-
                  Addresses or CIDRs of the proxies that are trusted to set `X-Forwarded-For`, which is read
                  from the right. Default: none.
                items:
                  type: string
                type: array
              whenIsolated:
                description: |-
                  What a pod does when it is cut off from most of its peers. `Share` (the default) lets the
                  pods that it can still reach use their fraction of each limit, `Allow` admits everything,
                  and `Deny` answers 503.
                enum:
                - Share
                - Allow
                - Deny
                type: string
            required:
            - selector
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            description: What the policy is doing.
            nullable: true
            properties:
              conditions:
                description: "`Accepted`, `Programmed` and `Synced`; `WouldLimit` with dry-run limits; `Warning`, `Stalled` and `Conflicted` while they hold."
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
              consumerKeys:
                description: "With `consumerSelector`: how many key hashes the selected consumers have."
                format: int64
                nullable: true
                type: integer
              limits:
                description: >-
                  Counts for each limit, summed over pods, since the limit last changed. Shedding
                  is listed last, as `_shedding`, with its tiers for keys.
                items:
                  properties:
                    allowed:
                      description: Requests that fitted the limit.
                      format: int64
                      type: integer
                    name:
                      description: The limit's name.
                      type: string
                    refused:
                      description: Requests that this limit refused.
                      format: int64
                      type: integer
                    resetsAt:
                      description: When that window ends.
                      format: date-time
                      nullable: true
                      type: string
                    since:
                      description: When the limit or its mode last changed.
                      format: date-time
                      type: string
                    suggestedLimit:
                      description: The smallest limit that would have refused none of the traffic seen.
                      x-kubernetes-preserve-unknown-fields: true
                    tenants:
                      description: "With `share`: the tenants that asked for most. At most 10."
                      items:
                        properties:
                          demand:
                            description: >-
                              What it asked for, in the limit's unit. Where tenants are many, these amounts
                              are lower bounds.
                            x-kubernetes-preserve-unknown-fields: true
                          served:
                            description: "Its share: what it was served, or in a dry run would have been."
                            x-kubernetes-preserve-unknown-fields: true
                          servedWithoutShare:
                            description: In a dry run, what the same limit would have served it without `share`.
                            x-kubernetes-preserve-unknown-fields: true
                          tenant:
                            description: The tenant's name, or a fingerprint where that is a secret.
                            type: string
                        required:
                        - demand
                        - served
                        - tenant
                        type: object
                      type: array
                    topKeys:
                      description: The keys most refused, or that would have been. At most 5.
                      items:
                        properties:
                          key:
                            description: "The key's fingerprint, or its value where the source says `reveal: true`."
                            type: string
                          refused:
                            description: Its requests that were refused, or would have been. A lower bound.
                            format: int64
                            type: integer
                        required:
                        - key
                        - refused
                        type: object
                      type: array
                    used:
                      description: "For a budget, or a fixed window of an hour or more: the most that any key has spent in this window."
                      x-kubernetes-preserve-unknown-fields: true
                    wouldRefuse:
                      description: Requests that passed only because the limit is a dry run.
                      format: int64
                      type: integer
                    wouldRefuseReasons:
                      additionalProperties:
                        format: int64
                        type: integer
                      description: |-
                        The LLM calls in `wouldRefuse` that would be refused however much quota were left, by
                        reason: `UnpricedModel`, `UnreadableBody`, `UnsupportedEncoding`, `BodyTooLarge`,
                        `WebSocket`, `BatchFile` or `CallTooLarge`.
                      type: object
                  required:
                  - allowed
                  - name
                  - refused
                  - since
                  - wouldRefuse
                  type: object
                type: array
              mode:
                description: The mode in force.
                enum:
                - Enforce
                - DryRun
                - null
                nullable: true
                type: string
              observedGeneration:
                description: The generation that this status describes.
                format: int64
                nullable: true
                type: integer
              refused:
                description: The sum of `refused` over the limits.
                format: int64
                nullable: true
                type: integer
              sidecars:
                description: Of the selected running pods, how many have the policy in force, such as `2/3`.
                nullable: true
                type: string
              wouldRefuse:
                description: The sum of `wouldRefuse` over the limits.
                format: int64
                nullable: true
                type: integer
            type: object
        required:
        - spec
        title: RateLimitPolicy
        type: object
        x-kubernetes-preserve-unknown-fields: true
    served: true
    storage: true
    subresources:
      status: {}
